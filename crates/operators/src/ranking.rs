//! The ways to number rows in an order. Rows that tie in the order are *peers*.

/// A ranking function of SQL. Each counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    /// `row_number()`: peers get different numbers.
    RowNumber,
    /// `rank()`: peers share the number of the first of them, which leaves gaps.
    Rank,
    /// `dense_rank()`: peers share a number, and there are no gaps.
    DenseRank,
}

impl Ranking {
    /// The ranking that the SQL function with this `name` computes, if any.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "row_number" => Some(Self::RowNumber),
            "rank" => Some(Self::Rank),
            "dense_rank" => Some(Self::DenseRank),
            _ => None,
        }
    }

    /// The rank of the row with this `row_number`, given the rank of the row before it and whether the two are peers.
    #[inline]
    pub fn next(self, previous_rank: u64, row_number: u64, is_peer: bool) -> u64 {
        match self {
            Self::Rank | Self::DenseRank if is_peer => previous_rank,
            Self::DenseRank => previous_rank + 1,
            Self::Rank | Self::RowNumber => row_number,
        }
    }
}
