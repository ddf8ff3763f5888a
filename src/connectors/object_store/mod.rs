//! Files in S3, Google Cloud Storage and Azure Blob Storage.

pub mod credentials;
pub mod download;
pub mod settings;
pub mod sink;
pub mod source;
pub mod store;
pub mod transport;
pub mod upload;
