//! Kafka topics.

pub mod client;
pub mod sink;
pub mod source;
