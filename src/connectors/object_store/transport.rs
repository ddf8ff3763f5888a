//! The HTTP client under `object_store`. What that library overlooks in a store's answers is put right here:
//!
//! - S3 may report a failed copy with the status 200 and an `<Error>` document.
//! - Azure may finish a copy later, and tells so only in a header.
//! - The last request of an upload in parts can have a condition on S3, and the library sends none.
//! - One key that is no valid `Path` fails a whole listing, and a folder marker (`dir/`) is listed as a file.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use async_trait::async_trait;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{ClientOptions, PutMode};
use regex::{Captures, Regex};
use reqwest::header::{CONTENT_LENGTH, HeaderValue, IF_MATCH, IF_NONE_MATCH};
use reqwest::{Method, StatusCode};

/// Stands in a listed key wherever the real key has what a [`Path`](object_store::path::Path) cannot hold. It is a
/// noncharacter of Unicode, so no real name has it.
pub const PLACEHOLDER: char = '\u{fdd0}';

/// The metadata key under which Azure's `x-ms-copy-status` is passed on.
pub const COPY_STATUS: &str = "weir-copy-status";

/// A write that must not replace what another writer has stored meanwhile.
pub struct ConditionalWrite {
    pub mode: PutMode,
    /// How often its deciding request was sent. After more than one, a refusal may be due to an earlier attempt.
    pub attempts: AtomicU32,
}

tokio::task_local! {
    /// Set while a task makes such a write, since the library passes nothing of the caller's to all of its requests.
    pub static CONDITIONAL_WRITE: Arc<ConditionalWrite>;
}

#[derive(Debug)]
pub struct TransportConnector;

impl HttpConnector for TransportConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Transport(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Transport(HttpClient);

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let query = request.uri().query().unwrap_or_default();
        let has = |parameter: &str| query.split('&').any(|it| it.starts_with(parameter));
        let is_listing = has("list-type=") || has("comp=list");
        let completes_upload = request.method() == Method::POST && has("uploadId=");
        let is_whole_put = request.method() == Method::PUT && !has("uploadId=");
        let is_copy = ["x-amz-copy-source", "x-goog-copy-source"].iter().any(|it| request.headers().contains_key(*it));

        if let Ok(write) = CONDITIONAL_WRITE.try_with(Arc::clone) {
            if completes_upload {
                add_condition(&mut request, &write.mode);
            }
            if completes_upload || is_whole_put {
                write.attempts.fetch_add(1, Relaxed);
            }
        }
        let mut response = self.0.execute(request).await?;
        if let Some(status) = response.headers().get("x-ms-copy-status").cloned() {
            response.headers_mut().insert("x-ms-meta-weir-copy-status", status);
        }
        if !response.status().is_success() || !(is_listing || is_copy || completes_upload) {
            return Ok(response);
        }

        let (mut head, body) = response.into_parts();
        let mut body = body.bytes().await?;
        if is_error_document(&body) {
            head.status = StatusCode::SERVICE_UNAVAILABLE;
        } else if is_listing && let Ok(listing) = str::from_utf8(&body) {
            body = with_valid_keys(listing).into();
            head.headers.remove(CONTENT_LENGTH);
        }
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

fn add_condition(request: &mut HttpRequest, mode: &PutMode) {
    match mode {
        PutMode::Overwrite => {}
        PutMode::Create => {
            request.headers_mut().insert(IF_NONE_MATCH, HeaderValue::from_static("*"));
        }
        PutMode::Update(version) => {
            if let Some(tag) = version.e_tag.as_deref().and_then(|tag| HeaderValue::from_str(tag).ok()) {
                request.headers_mut().insert(IF_MATCH, tag);
            }
        }
    }
}

fn is_error_document(body: &[u8]) -> bool {
    static ROOT: LazyLock<regex::bytes::Regex> =
        LazyLock::new(|| regex::bytes::Regex::new(r"^\s*(?:<\?[^>]*>\s*)?<Error[\s>]").expect("the pattern is valid"));
    ROOT.is_match(body)
}

/// `listing` with a [`PLACEHOLDER`] for each control character of a key, and in each part that is empty, `.` or `..`.
fn with_valid_keys(listing: &str) -> String {
    static KEY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(<Key>|<Blob>\s*<Name>)([^<]+)").expect("the pattern is valid"));
    static CONTROL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"[\x00-\x1f\x7f]|&#(?:[xX]0*(?:1?[0-9a-fA-F]|7[fF])|0*(?:[12]?[0-9]|3[01]|127));")
            .expect("the pattern is valid")
    });
    let placeholder = PLACEHOLDER.to_string();
    let valid_part = |part: &str| match part {
        "" | "." | ".." => format!("{PLACEHOLDER}{part}"),
        _ => CONTROL.replace_all(part, placeholder.as_str()).into_owned(),
    };
    let valid_key = |found: &Captures| {
        let parts: Vec<_> = found[2].split('/').map(valid_part).collect();
        format!("{}{}", &found[1], parts.join("/"))
    };
    KEY.replace_all(listing, valid_key).into_owned()
}
