//! Object stores: finding, listing, reading and removing objects. `upload.rs` writes them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Seek};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Attribute, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use parking_lot::Mutex;

use super::Cloud;
use super::transport::PLACEHOLDER;
use crate::Result;
use crate::connectors::remote::{Address, Download, Object, wait, with_causes};
use crate::disk::none_if_missing;

/// The metadata that marks an object as weir's. Whoever replaces the object removes it.
pub const OWN_MARK: &str = "weir";

pub const REQUESTS_AT_ONCE: usize = 16;

/// How many objects one request lists.
const PAGE_OBJECTS: usize = 1000;

/// The marker of a folder is empty, or holds a word, such as the `placeholder` of Google's console.
const MAX_MARKER_BYTES: u64 = 16;

/// Clients by their addresses, since making one reads the system's certificates.
static CLIENTS: LazyLock<Mutex<HashMap<Address, Arc<dyn ObjectStore>>>> = LazyLock::new(Mutex::default);

/// A place in a bucket. Keys are from there.
#[derive(Clone)]
pub struct Store {
    pub client: Arc<dyn ObjectStore>,
    pub is_s3: bool,
    /// The URL of the bucket.
    bucket: String,
    /// The key in it, with no `/` at its end.
    pub key: String,
}

pub fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error::*;
    let mut text = with_causes(&error);
    // The library has no kind of its own for a listing that is denied.
    let is_denied = ["401", "403"].iter().any(|status| text.contains(&format!("code: {status}")));
    let kind = match error {
        NotFound { .. } => io::ErrorKind::NotFound,
        Precondition { .. } | AlreadyExists { .. } => io::ErrorKind::StaleNetworkFileHandle,
        _ if is_denied => io::ErrorKind::PermissionDenied,
        _ => io::ErrorKind::Other,
    };
    if is_denied {
        text += "; give credentials in the usual variables or as options, or set `instance_credentials = true`";
    }
    io::Error::new(kind, text)
}

impl Address {
    pub fn store(&self) -> Result<Store> {
        let (scheme, rest) = self.url.split_once("://").unwrap_or_default();
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let root = self.with_url(format!("{scheme}://{bucket}"));
        let known = CLIENTS.lock().get(&root).cloned();
        let client = known.map_or_else(|| root.connect(), Ok)?;
        CLIENTS.lock().insert(root.clone(), client.clone());
        Ok(Store {
            client,
            is_s3: Cloud::of(self)? == Cloud::S3,
            bucket: root.url,
            key: key.trim_end_matches('/').to_owned(),
        })
    }
}

impl std::fmt::Display for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}", format!("{}/{}", self.bucket, self.key).trim_end_matches('/'))
    }
}

impl Store {
    /// Another place in the same bucket.
    pub fn at(&self, key: &str) -> Self {
        Self { key: key.to_owned(), ..self.clone() }
    }

    pub fn path(&self, key: &str) -> io::Result<Path> {
        Path::parse([&self.key, key].join("/").trim_matches('/')).map_err(io::Error::other)
    }

    pub fn run<T: Send + 'static, F>(
        &self,
        key: &str,
        work: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        wait(work(self.client.clone(), self.path(key)?)).map_err(failure)
    }

    fn object(&self, meta: ObjectMeta) -> Object {
        let name = format!("{}/{}", self.bucket, meta.location).replace(PLACEHOLDER, "");
        Object::in_store(name, self.client.clone(), meta)
    }

    /// The key of an `object` that was listed here.
    pub fn key_of<'a>(&self, object: &'a Object) -> &'a str {
        let key = object.name.get(self.bucket.len() + 1 + self.key.len()..).unwrap_or_default();
        key.trim_start_matches('/')
    }

    /// How to write an object only if it is still as it is now.
    pub fn unless_changed(&self, key: &str) -> io::Result<PutMode> {
        let found = none_if_missing(self.run(key, |client, path| async move { client.head(&path).await }))?;
        Ok(found.map_or(PutMode::Create, |it| PutMode::Update(UpdateVersion { e_tag: it.e_tag, version: it.version })))
    }

    pub fn find(&self, key: &str) -> io::Result<Option<Object>> {
        if self.key.is_empty() && key.is_empty() {
            return Ok(None);
        }
        // Some stores show a directory as an object with nothing in it.
        let found = none_if_missing(self.run(key, |client, path| async move { client.head(&path).await }))?;
        let is_directory = |meta: &ObjectMeta| meta.size == 0 && self.list(key).is_ok_and(|below| !below.is_empty());
        Ok(found.filter(|meta| !is_directory(meta)).map(|meta| self.object(meta)))
    }

    /// The objects below `key`, without the empty ones that only stand for folders.
    pub fn list(&self, key: &str) -> io::Result<Vec<Object>> {
        self.list_at_most(key, usize::MAX)
    }

    /// As many of those as one request gives.
    pub fn list_first(&self, key: &str) -> io::Result<Vec<Object>> {
        self.list_at_most(key, PAGE_OBJECTS)
    }

    fn list_at_most(&self, key: &str, most: usize) -> io::Result<Vec<Object>> {
        let listed: Vec<ObjectMeta> =
            self.run(key, |client, path| client.list(Some(&path)).take(most).try_collect())?;
        let own = self.path(key)?;
        let folders: HashSet<&str> = listed.iter().flat_map(|meta| folders_of(meta.location.as_ref())).collect();
        let is_folder = |meta: &ObjectMeta| {
            let key: &str = meta.location.as_ref();
            let ends_in_slash = key.strip_suffix(PLACEHOLDER).is_some_and(|rest| rest.ends_with('/'));
            let is_marker =
                if ends_in_slash { meta.size <= MAX_MARKER_BYTES } else { meta.size == 0 && folders.contains(key) };
            meta.location == own || is_marker
        };
        Ok(listed.iter().filter(|meta| !is_folder(meta)).map(|meta| self.object(meta.clone())).collect())
    }

    /// The bytes of a small object, and its version.
    pub fn get(&self, key: &str) -> io::Result<Option<(Bytes, UpdateVersion)>> {
        none_if_missing(self.run(key, |client, path| async move {
            let found = client.get(&path).await?;
            let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
            Ok((found.bytes().await?, version))
        }))
    }

    /// A temporary file with the bytes of an object.
    pub fn download(&self, key: &str) -> io::Result<Option<File>> {
        let Some(object) = self.find(key)? else { return Ok(None) };
        let mut file = tempfile::tempfile()?;
        io::copy(&mut Download::start(object.into()), &mut file)?;
        file.rewind()?;
        Ok(Some(file))
    }

    /// Whether replacing the object loses nothing of someone else's.
    pub fn may_replace(&self, key: &str) -> io::Result<bool> {
        let options = GetOptions { head: true, ..GetOptions::default() };
        let found =
            self.run(key, |client, path| async move { client.get_opts(&path, options).await.map(|it| it.attributes) });
        Ok(none_if_missing(found)?.is_none_or(|all| {
            all.iter().any(|(it, _)| matches!(it, Attribute::Metadata(name) if name.eq_ignore_ascii_case(OWN_MARK)))
        }))
    }

    /// An object that is gone already is no failure.
    pub fn remove(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
        let mut removals = Vec::new();
        for key in keys {
            let client = self.client.clone();
            let path = self.path(key.as_ref())?;
            removals.push(async move { none_if_missing(client.delete(&path).await.map_err(failure)).map(drop) });
        }
        wait(futures::stream::iter(removals).buffer_unordered(REQUESTS_AT_ONCE).try_collect())
    }
}

/// `a` and `a/b`, for the key `a/b/c`.
pub fn folders_of(key: &str) -> impl Iterator<Item = &str> {
    key.match_indices('/').map(move |(at, _)| &key[..at])
}
