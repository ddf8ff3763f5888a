//! One file at an `http://` or `https://` address.
//!
//! The file is read in ranges if the server vouches that they are of one version. Otherwise it is downloaded in one answer.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, ETAG, HeaderName, LAST_MODIFIED, RANGE, RETRY_AFTER,
};
use reqwest::{Client, Response, StatusCode};

use crate::connectors::backoff::Backoff;
use crate::connectors::object_store::download::ObjectBackend;
use crate::connectors::remote::{Address, Object, wait, with_causes};

const MAX_ATTEMPTS: u32 = 4;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(200);

/// The longest `Retry-After` that is honoured in full.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| {
    // A `Referer` would show the query, and any token in it, to the host of a redirect.
    let builder = Client::builder().user_agent(concat!("weir/", env!("CARGO_PKG_VERSION"))).referer(false);
    builder.connect_timeout(Duration::from_secs(10)).read_timeout(Duration::from_secs(60)).build()
});

/// The addresses whose file has changed between two ranges. From then on they are downloaded in one answer.
static UNSTABLE: LazyLock<Mutex<HashSet<Address>>> = LazyLock::new(Mutex::default);

/// Why one attempt failed.
enum AttemptError {
    Final(io::Error),
    /// Another attempt may succeed, no sooner than after this delay.
    Transient(io::Error, Duration),
}

impl From<io::Error> for AttemptError {
    fn from(error: io::Error) -> Self {
        Self::Final(error)
    }
}

impl From<reqwest::Error> for AttemptError {
    fn from(error: reqwest::Error) -> Self {
        Self::Transient(io::Error::other(with_causes(&error.without_url())), Duration::ZERO)
    }
}

async fn with_retries<T, F: Future<Output = Result<T, AttemptError>>>(attempt: impl Fn() -> F) -> io::Result<T> {
    let mut backoff = Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
    let mut attempts = 1;
    loop {
        let retry_after = match attempt().await {
            Ok(done) => return Ok(done),
            Err(AttemptError::Transient(_, delay)) if attempts < MAX_ATTEMPTS => delay,
            Err(AttemptError::Transient(error, _) | AttemptError::Final(error)) => return Err(error),
        };
        tokio::time::sleep(retry_after.clamp(backoff.next_delay(), MAX_RETRY_DELAY)).await;
        attempts += 1;
    }
}

fn header(response: &Response, name: HeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// An answer that has the file, or says that the range is beyond it.
async fn get(address: &Address, range: Option<Range<u64>>) -> Result<Response, AttemptError> {
    let client = CLIENT.as_ref().map_err(|error| io::Error::other(with_causes(error)))?;
    let mut request = client.get(&address.url).header(ACCEPT_ENCODING, "identity");
    if let Some(range) = &range {
        request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
    }
    let response = request.send().await?;
    let status = response.status();
    let refusal = format!("the server answered {status}, and not with the file");
    match status.as_u16() {
        200 | 203 | 204 | 206 => Ok(response),
        416 if range.is_some() => Ok(response),
        404 => Err(io::Error::new(io::ErrorKind::NotFound, refusal).into()),
        202 | 408 | 429 | 500.. => {
            let seconds = header(&response, RETRY_AFTER).and_then(|it| it.parse().ok()).unwrap_or(0);
            Err(AttemptError::Transient(io::Error::other(refusal), Duration::from_secs(seconds)))
        }
        _ => Err(io::Error::other(refusal).into()),
    }
}

/// What an answer with a part of the file says of it.
#[derive(PartialEq)]
struct ContentRange {
    range: Range<u64>,
    /// The size of the whole file, if the server knows it.
    size: Option<u64>,
    /// What changes when the file does. Empty if the server gives nothing.
    version: String,
}

impl ContentRange {
    /// `None` unless `response` has plain bytes from a known place in the file.
    fn of(response: &Response) -> Option<Self> {
        if response.status() != StatusCode::PARTIAL_CONTENT || encoding(response).is_some() {
            return None;
        }
        let (range, size) = header(response, CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let version = header(response, ETAG).or(header(response, LAST_MODIFIED)).unwrap_or_default().to_owned();
        let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
        Some(Self { range, size: size.parse().ok(), version })
    }
}

fn encoding(response: &Response) -> Option<String> {
    header(response, CONTENT_ENCODING).map(str::to_lowercase).filter(|it| !it.is_empty() && it != "identity")
}

fn is_labelled_html(response: &Response) -> bool {
    header(response, CONTENT_TYPE).is_some_and(|it| it.to_lowercase().contains("html"))
}

impl Address {
    /// The file on a web server. If it `is_polled`, its version changes whenever its content does.
    pub fn web_file(&self, is_polled: bool) -> io::Result<Option<Object>> {
        let address = self.clone();
        crate::disk::none_if_missing(wait(async move { with_retries(|| find(&address, is_polled)).await }))
    }
}

async fn find(address: &Address, is_polled: bool) -> Result<Object, AttemptError> {
    let is_unstable = UNSTABLE.lock().contains(address);
    if !is_unstable {
        let response = get(address, Some(0..1)).await?;
        if !matches!(response.status(), StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) {
            return download(address, response).await;
        }
        // A second answer shows whether the version stays, which behind a load balancer it may not.
        if let Some(part) = ContentRange::of(&response)
            && !is_labelled_html(&response)
            && !(is_polled && part.version.is_empty())
            && ContentRange::of(&get(address, Some(0..1)).await?).as_ref() == Some(&part)
        {
            if let Some(size) = part.size {
                return Ok(Object::new(address.to_string(), size, part.version, ObjectBackend::Http(address.clone())));
            }
            if let Some(copy) = download_in_ranges(address, &part.version).await? {
                return Ok(local_copy(address, copy)?);
            }
        }
    }
    download(address, get(address, None).await?).await
}

/// Keeps all of `response` in a temporary file.
async fn download(address: &Address, mut response: Response) -> Result<Object, AttemptError> {
    let is_whole = |part: ContentRange| part.range.start == 0 && part.size == Some(part.range.end);
    if response.status() == StatusCode::PARTIAL_CONTENT && !ContentRange::of(&response).is_some_and(is_whole) {
        return Err(io::Error::other("the server gave a part of the file when it was asked for all").into());
    }
    let mut copy = tempfile::tempfile()?;
    while let Some(bytes) = response.chunk().await? {
        copy.write_all(&bytes)?;
    }
    if let Some(encoding) = encoding(&response) {
        copy = decoded(copy, &encoding, &address.to_string())?;
    }
    // Many servers call any text HTML, so the label alone proves nothing.
    if is_labelled_html(&response) && !is_page_wanted(address, &response) {
        let mut start = Vec::new();
        copy.rewind()?;
        (&copy).take(64 << 10).read_to_end(&mut start)?;
        if starts_with_tag(&start) {
            let cause = "the server answered with a web page, such as one to log in on; use the file's own address";
            return Err(io::Error::other(cause).into());
        }
    }
    Ok(local_copy(address, copy)?)
}

/// Fetches a file of unknown size, range after range until none is left. `None` unless all are of this `version`.
async fn download_in_ranges(address: &Address, version: &str) -> Result<Option<File>, AttemptError> {
    let mut copy = tempfile::tempfile()?;
    loop {
        let at = copy.stream_position()?;
        let mut response = get(address, Some(at..i64::MAX as u64)).await?;
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(Some(copy));
        }
        let goes_on = |part: ContentRange| part.range.start == at && part.version == version;
        if version.is_empty() || !ContentRange::of(&response).is_some_and(goes_on) {
            return Ok(None);
        }
        while let Some(bytes) = response.chunk().await? {
            copy.write_all(&bytes)?;
        }
        if copy.stream_position()? == at {
            return Ok(Some(copy));
        }
    }
}

/// The file at `address`, all of which is in `copy`. Its version is its checksum.
fn local_copy(address: &Address, mut copy: File) -> io::Result<Object> {
    copy.rewind()?;
    let mut block = Vec::new();
    let mut checksum = crc32fast::Hasher::new();
    while (&copy).take(1 << 20).read_to_end(&mut block)? > 0 {
        checksum.update(&block);
        block.clear();
    }
    let size = copy.stream_position()?;
    Ok(Object::new(address.to_string(), size, checksum.finalize().to_string(), ObjectBackend::Copy(copy.into())))
}

fn starts_with_tag(text: &[u8]) -> bool {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii_start();
    matches!(text, [b'<', next, ..] if next.is_ascii_alphabetic() || b"!?".contains(next))
}

/// Whether `address` names a page, and the answer comes from there.
fn is_page_wanted(address: &Address, response: &Response) -> bool {
    let path = response.url().path();
    address.parsed().is_ok_and(|asked| asked.path() == path)
        && ["/", ".html", ".htm"].iter().any(|it| path.ends_with(it))
}

/// `file` without its `Content-Encoding`. One that is called `name.gz` stays as it is, and is unpacked by that name.
fn decoded(mut file: File, encoding: &str, name: &str) -> io::Result<File> {
    file.rewind()?;
    let name = name.to_lowercase();
    let mut decoder: Box<dyn Read> = match encoding {
        "gzip" | "x-gzip" if name.ends_with(".gz") => return Ok(file),
        "zstd" if name.ends_with(".zst") => return Ok(file),
        "gzip" | "x-gzip" => Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::new(file))),
        "deflate" => Box::new(flate2::read::ZlibDecoder::new(file)),
        "zstd" => Box::new(zstd::Decoder::new(file)?),
        // Not encodings at all, but often put there.
        "utf-8" | "utf8" | "none" | "binary" | "aws-chunked" => return Ok(file),
        _ => {
            return Err(io::Error::other(format!(
                "it comes with the Content-Encoding `{encoding}`, which weir cannot read"
            )));
        }
    };
    let mut plain = tempfile::tempfile()?;
    io::copy(&mut decoder, &mut plain)?;
    Ok(plain)
}

/// All of `range`. A server may give less than it is asked for, so the rest is asked for again.
pub async fn range(address: &Address, object: &Object, mut range: Range<u64>) -> io::Result<Vec<Bytes>> {
    let mut pieces = Vec::new();
    while !range.is_empty() {
        let more = with_retries(|| start_of_range(address, object, range.clone())).await?;
        range.start += more.iter().map(|piece| piece.len() as u64).sum::<u64>();
        pieces.extend(more);
    }
    Ok(pieces)
}

/// At least one byte from the start of `wanted`.
async fn start_of_range(address: &Address, object: &Object, wanted: Range<u64>) -> Result<Vec<Bytes>, AttemptError> {
    let mut response = get(address, Some(wanted.clone())).await?;
    let Some(part) =
        ContentRange::of(&response).filter(|it| it.size == Some(object.size) && it.version == object.version)
    else {
        UNSTABLE.lock().insert(address.clone());
        return Err(io::Error::new(io::ErrorKind::StaleNetworkFileHandle, "it changed while it was being read").into());
    };
    if !part.range.contains(&wanted.start) {
        return Err(io::Error::other("the server gave another range than it was asked for").into());
    }
    let mut pieces = Vec::new();
    let mut at = part.range.start;
    while let Some(piece) = response.chunk().await? {
        let end = at + piece.len() as u64;
        let overlap = wanted.start.max(at)..wanted.end.min(end);
        if !overlap.is_empty() {
            pieces.push(piece.slice((overlap.start - at) as usize..(overlap.end - at) as usize));
        }
        at = end;
    }
    if at != part.range.end {
        let error = io::Error::other("the server gave another number of bytes than it announced");
        return Err(AttemptError::Transient(error, Duration::ZERO));
    }
    Ok(pieces)
}
