//! Whether a result is final, grows or changes.

/// What kind of result a query has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResultKind {
    /// The rows of a bounded query.
    Bounded,
    /// Rows of a streaming query, which are only ever added.
    Growing,
    /// Rows of a streaming query with a first column `_op`, which is `insert` or `delete`.
    Changing,
}
