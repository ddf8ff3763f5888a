//! The ways to number rows in an order.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    RowNumber,
    Rank,
    DenseRank,
}

impl Ranking {
    pub fn named(name: &str) -> Option<Self> {
        [("row_number", Self::RowNumber), ("rank", Self::Rank), ("dense_rank", Self::DenseRank)]
            .iter()
            .find(|it| it.0 == name)
            .map(|it| it.1)
    }

    /// The rank of the row with this `number`, given the rank of the one `before` and whether they tie.
    #[inline]
    pub fn next(self, before: u64, number: u64, ties: bool) -> u64 {
        match self {
            Self::Rank | Self::DenseRank if ties => before,
            Self::DenseRank => before + 1,
            _ => number,
        }
    }
}
