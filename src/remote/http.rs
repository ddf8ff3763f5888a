//! One file at an `http://` or `https://` address.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use reqwest::{Client, Response, StatusCode};

use super::download::Origin;
use super::{Address, Object, wait, with_causes};

const ATTEMPTS: u32 = 4;

static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| {
    let builder = Client::builder().user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")));
    builder.connect_timeout(Duration::from_secs(10)).read_timeout(Duration::from_secs(60)).build()
});

fn failure(error: reqwest::Error) -> io::Error {
    let kind =
        if error.status() == Some(StatusCode::NOT_FOUND) { io::ErrorKind::NotFound } else { io::ErrorKind::Other };
    io::Error::new(kind, with_causes(&error.without_url()))
}

async fn get(address: &Address, range: &Range<u64>) -> io::Result<Response> {
    let client = CLIENT.as_ref().map_err(|error| io::Error::other(with_causes(error)))?;
    let request = client.get(&address.url).header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
    match request.send().await.map_err(failure)? {
        empty if empty.status() == StatusCode::RANGE_NOT_SATISFIABLE => Ok(empty),
        response => response.error_for_status().map_err(failure),
    }
}

/// The size of the whole file, and what changes when it does.
fn identity(response: &Response) -> Option<(u64, String)> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let size = header(CONTENT_RANGE)?.rsplit_once('/')?.1.parse().ok()?;
    Some((size, header(ETAG).or(header(LAST_MODIFIED)).unwrap_or_default().to_owned()))
}

/// From a server that gives no ranges, this downloads the whole file.
pub fn find(address: &Address) -> io::Result<Option<Object>> {
    let address = address.clone();
    crate::disk::unless_absent(wait(async move {
        let (mut response, name) = (get(&address, &(0..1)).await?, address.to_string());
        if let Some((size, version)) = identity(&response) {
            return Ok(Object { name, size, version, origin: Origin::Http(address) });
        }
        if response.status() == StatusCode::PARTIAL_CONTENT {
            response = get(&address, &(0..i64::MAX as u64)).await?;
        }
        let (mut copy, mut sum, mut size) = (tempfile::tempfile()?, crc32fast::Hasher::new(), 0);
        while response.status().is_success()
            && let Some(bytes) = response.chunk().await.map_err(failure)?
        {
            copy.write_all(&bytes)?;
            sum.update(&bytes);
            size += bytes.len() as u64;
        }
        Ok(Object { name, size, version: sum.finalize().to_string(), origin: Origin::Copy(copy.into()) })
    }))
}

pub async fn range(address: &Address, object: &Object, range: Range<u64>) -> io::Result<Vec<Bytes>> {
    let attempt = || async {
        let mut response = get(address, &range).await?;
        if identity(&response).is_none_or(|(size, version)| size != object.size || version != object.version) {
            return Err(io::Error::new(io::ErrorKind::StaleNetworkFileHandle, "it changed while it was being read"));
        }
        let mut pieces = Vec::new();
        while let Some(piece) = response.chunk().await.map_err(failure)? {
            pieces.push(piece);
        }
        Ok(pieces)
    };
    for failures in 1..ATTEMPTS {
        match attempt().await {
            Err(error) if error.kind() == io::ErrorKind::Other => {
                tokio::time::sleep(Duration::from_millis(100 << failures)).await
            }
            done => return done,
        }
    }
    attempt().await
}
