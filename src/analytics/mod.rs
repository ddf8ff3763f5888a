//! k-means and PageRank, on plain slices.

mod kmeans;
mod pagerank;

pub use kmeans::kmeans;
pub use pagerank::pagerank;
