//! Object stores, and the few operations on them that weir needs.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::*;
use parking_lot::Mutex;

use super::{Address, Object, http, wait, with_causes};
use crate::disk::unless_absent;
use crate::{Error, Result};

/// An upload larger than this goes in parts of this size.
const PART_BYTES: usize = 16 << 20;

/// The metadata that marks an object as weir's. Whoever replaces the object removes it.
const OWN_MARK: &str = "weir";

/// Clients by their addresses, since making one reads the system's certificates.
static CLIENTS: LazyLock<Mutex<HashMap<Address, Arc<dyn ObjectStore>>>> = LazyLock::new(Mutex::default);

/// A place in a bucket. Keys are from there.
#[derive(Clone)]
pub struct Store {
    client: Arc<dyn ObjectStore>,
    /// The URL of the bucket.
    bucket: String,
    /// The key in it, with no `/` at its end.
    pub key: String,
}

pub(super) fn failure(error: object_store::Error) -> io::Error {
    use object_store::Error::*;
    let kind = match error {
        NotFound { .. } => io::ErrorKind::NotFound,
        Precondition { .. } | AlreadyExists { .. } => io::ErrorKind::StaleNetworkFileHandle,
        _ => io::ErrorKind::Other,
    };
    let mut text = with_causes(&error);
    if ["401", "403"].iter().any(|status| text.contains(&format!("code: {status}"))) {
        text += "; give credentials in the usual variables or as options, or set `instance_credentials = true`";
    }
    io::Error::new(kind, text)
}

impl Address {
    /// The objects whose keys start with all of its own that has no wildcard: that object, or else those below it.
    pub fn objects(&self) -> Result<Vec<Object>> {
        let listed = match self.family() {
            "http" => http::find(self).map(|object| object.into_iter().collect()),
            _ => {
                let mut store = self.store()?;
                let (key, is_directory) = (store.key.clone(), self.url.ends_with('/'));
                if let Some(wildcard) = key.find(['*', '?', '[']) {
                    store.key.truncate(key[..wildcard].rfind('/').unwrap_or(0));
                }
                let one = (store.key == key && !is_directory).then(|| store.find("")).transpose();
                one.and_then(|one| one.flatten().map_or_else(|| store.list(""), |one| Ok(vec![one])))
            }
        };
        listed.map_err(|error| Error::io(format_args!("list {self}"), error))
    }

    pub fn store(&self) -> Result<Store> {
        let (scheme, rest) = self.url.split_once("://").unwrap_or_default();
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        let root = Self { url: format!("{scheme}://{bucket}"), settings: self.settings.clone() };
        let known = CLIENTS.lock().get(&root).cloned();
        let client = known.map_or_else(|| root.connect(), Ok)?;
        CLIENTS.lock().insert(root.clone(), client.clone());
        Ok(Store { client, bucket: root.url, key: key.trim_end_matches('/').to_owned() })
    }
}

impl Store {
    fn path(&self, key: &str) -> io::Result<Path> {
        Path::parse([&self.key, key].join("/").trim_matches('/')).map_err(io::Error::other)
    }

    fn run<T: Send + 'static, F>(&self, key: &str, work: impl FnOnce(Arc<dyn ObjectStore>, Path) -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        wait(work(self.client.clone(), self.path(key)?)).map_err(failure)
    }

    fn object(&self, meta: ObjectMeta) -> Object {
        Object::in_store(format!("{}/{}", self.bucket, meta.location), self.client.clone(), meta)
    }

    /// The key of an `object` that was listed here.
    pub fn key_of<'a>(&self, object: &'a Object) -> &'a str {
        object.name[self.bucket.len() + 1 + self.key.len()..].trim_start_matches('/')
    }

    /// How to write an object only if it is still as it is now.
    pub fn unless_changed(&self, key: &str) -> io::Result<PutMode> {
        let found = unless_absent(self.run(key, |client, path| async move { client.head(&path).await }))?;
        Ok(found.map_or(PutMode::Create, |it| PutMode::Update(UpdateVersion { e_tag: it.e_tag, version: it.version })))
    }

    pub fn find(&self, key: &str) -> io::Result<Option<Object>> {
        if self.key.is_empty() && key.is_empty() {
            return Ok(None);
        }
        // Some stores show a directory as an object with nothing in it.
        let found = unless_absent(self.run(key, |client, path| async move { client.head(&path).await }))?;
        let is_directory = |meta: &ObjectMeta| meta.size == 0 && self.list(key).is_ok_and(|below| !below.is_empty());
        Ok(found.filter(|meta| !is_directory(meta)).map(|meta| self.object(meta)))
    }

    pub fn list(&self, key: &str) -> io::Result<Vec<Object>> {
        let listed: Vec<_> = self.run(key, |client, path| client.list(Some(&path)).try_collect())?;
        let own = self.path(key)?;
        Ok(listed.into_iter().filter(|meta| meta.location != own).map(|meta| self.object(meta)).collect())
    }

    /// The bytes of a small object, and its version.
    pub fn get(&self, key: &str) -> io::Result<Option<(Bytes, UpdateVersion)>> {
        unless_absent(self.run(key, |client, path| async move {
            let found = client.get(&path).await?;
            let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
            Ok((found.bytes().await?, version))
        }))
    }

    /// Whether replacing the object loses nothing of someone else's.
    pub fn may_replace(&self, key: &str) -> io::Result<bool> {
        let options = GetOptions { head: true, ..GetOptions::default() };
        let found =
            self.run(key, |client, path| async move { client.get_opts(&path, options).await.map(|it| it.attributes) });
        Ok(unless_absent(found)?.is_none_or(|all| {
            all.iter().any(|(it, _)| matches!(it, Attribute::Metadata(name) if name.eq_ignore_ascii_case(OWN_MARK)))
        }))
    }

    pub fn put(&self, key: &str, bytes: impl Into<PutPayload>, mode: PutMode) -> io::Result<()> {
        self.put_marked(key, bytes.into(), PutOptions { mode, ..PutOptions::default() })
    }

    fn put_marked(&self, key: &str, payload: PutPayload, options: PutOptions) -> io::Result<()> {
        self.run(key, |client, path| async move { client.put_opts(&path, payload, options).await.map(drop) })
    }

    /// Uploads `file`, which appears whole or not at all; as weir's own if `is_own`.
    pub fn upload(&self, key: &str, mut file: File, is_own: bool, mode: PutMode) -> io::Result<()> {
        let attributes: Attributes =
            is_own.then_some((Attribute::Metadata(OWN_MARK.into()), "written")).into_iter().collect();
        let mut next_part = move || {
            let mut part = Vec::with_capacity(PART_BYTES);
            file.by_ref().take(PART_BYTES as u64).read_to_end(&mut part).map(|_| part)
        };
        let mut part = next_part()?;
        if part.len() < PART_BYTES {
            return self.put_marked(key, part.into(), PutOptions { attributes, mode, ..PutOptions::default() });
        }
        // An upload in parts cannot be conditional.
        if mode != PutMode::Overwrite && mode != self.unless_changed(key)? {
            return Err(io::ErrorKind::StaleNetworkFileHandle.into());
        }
        self.run(key, |client, path| async move {
            let options = PutMultipartOptions { attributes, ..PutMultipartOptions::default() };
            let mut upload =
                WriteMultipart::new_with_chunk_size(client.put_multipart_opts(&path, options).await?, PART_BYTES);
            while !part.is_empty() {
                upload.wait_for_capacity(4).await?;
                upload.put(part.into());
                part = next_part()
                    .map_err(|error| object_store::Error::Generic { store: "upload", source: error.into() })?;
            }
            upload.finish().await.map(drop)
        })
    }

    /// Copies each object that is still there, and then removes it. This is safe to do again.
    pub fn rename(&self, renames: &[(String, String)]) -> io::Result<()> {
        let pairs =
            renames.iter().map(|(from, to)| Ok((self.path(from)?, self.path(to)?))).collect::<io::Result<Vec<_>>>()?;
        self.for_each(pairs, |client, (from, to)| async move {
            // Stores differ in how they refuse to copy what is not there.
            match client.copy(&from, &to).await {
                Err(error) => client.head(&from).await.and(Err(error)),
                Ok(()) => client.delete(&from).await,
            }
        })
    }

    pub fn remove(&self, keys: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
        let paths = keys.into_iter().map(|key| self.path(key.as_ref())).collect::<io::Result<Vec<_>>>()?;
        self.for_each(paths, |client, path| async move { client.delete(&path).await })
    }

    /// Does `work` for several items at a time. An object that is gone is no failure.
    fn for_each<T: Send + 'static, F>(&self, items: Vec<T>, work: fn(Arc<dyn ObjectStore>, T) -> F) -> io::Result<()>
    where
        F: Future<Output = object_store::Result<()>> + Send + 'static,
    {
        let client = self.client.clone();
        let done = futures::stream::iter(items).map(move |item| work(client.clone(), item)).buffer_unordered(16);
        wait(done.map(|result| unless_absent(result.map_err(failure)).map(drop)).try_collect())
    }
}
