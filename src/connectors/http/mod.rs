//! One file on a web server.

pub mod client;
