//! Writing and moving objects, with no trust in an answer that leaves the outcome open.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    Attribute, Attributes, GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions,
    WriteMultipart,
};

use super::store::{OWN_MARK, REQUESTS_AT_ONCE, failure};
use super::transport::{CONDITIONAL_WRITE, COPY_STATUS, ConditionalWrite};
use crate::connectors::remote::{Download, Store, wait};
use crate::disk::none_if_missing;

/// An upload larger than this goes in parts of this size, or of what keeps them to [`MAX_PARTS`].
const PART_BYTES: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

/// Only S3 takes a condition on an upload in parts. For other stores such a write is one request, from memory.
const MAX_CONDITIONAL_BYTES: u64 = 512 << 20;

/// How long a copy that the store finishes in the background is waited for.
const COPY_TIMEOUT: Duration = Duration::from_secs(600);

impl Store {
    /// Writes a small object. If `mode` has a condition that no longer holds, the error is [gone](crate::connectors::remote::is_gone).
    pub fn put(&self, key: &str, bytes: Vec<u8>, mode: PutMode) -> io::Result<()> {
        let size = bytes.len() as u64;
        self.write(key, io::Cursor::new(bytes), size, Attributes::new(), mode)
    }

    /// Writes `file` as an object, which appears whole or not at all. If `is_own`, it is marked as weir's.
    pub fn upload(&self, key: &str, file: File, is_own: bool, mode: PutMode) -> io::Result<()> {
        let mut attributes = Attributes::new();
        if is_own {
            attributes.insert(Attribute::Metadata(OWN_MARK.into()), "written".into());
        }
        let size = file.metadata()?.len();
        self.write(key, file, size, attributes, mode)
    }

    fn write(
        &self,
        key: &str,
        mut content: impl Read + Seek,
        size: u64,
        attributes: Attributes,
        mode: PutMode,
    ) -> io::Result<()> {
        let is_conditional = mode != PutMode::Overwrite;
        let write = Arc::new(ConditionalWrite { mode, attempts: 0.into() });
        let sent = if size < PART_BYTES || (is_conditional && !self.is_s3) {
            self.send_whole(key, &mut content, size, attributes, write.clone())
        } else {
            self.send_in_parts(key, &mut content, size, attributes, write.clone())
        };
        let Err(error) = sent else { return Ok(()) };
        let is_refused =
            matches!(error.kind(), io::ErrorKind::StaleNetworkFileHandle | io::ErrorKind::PermissionDenied);
        let attempts = write.attempts.load(Relaxed);
        if !is_conditional || attempts == 0 || (attempts == 1 && is_refused) {
            return Err(error);
        }
        // An attempt may have taken effect and lost its answer. Repeating the statement would then double its rows.
        match self.starts_with(key, content) {
            Ok(true) => Ok(()),
            Ok(false) => Err(error),
            Err(_) => Err(io::Error::other(format!("it may have been written, so look before you try again: {error}"))),
        }
    }

    fn send_whole(
        &self,
        key: &str,
        content: &mut impl Read,
        size: u64,
        attributes: Attributes,
        write: Arc<ConditionalWrite>,
    ) -> io::Result<()> {
        if size > MAX_CONDITIONAL_BYTES {
            return Err(io::Error::other(format!(
                "in this store an object of over {} cannot safely be added to; end the location with /",
                ByteSize(MAX_CONDITIONAL_BYTES)
            )));
        }
        let bytes = read_part(content, size)?;
        let options = PutOptions { attributes, mode: write.mode.clone(), ..PutOptions::default() };
        self.run(key, |client, path| {
            CONDITIONAL_WRITE.scope(write, async move { client.put_opts(&path, bytes.into(), options).await.map(drop) })
        })
    }

    fn send_in_parts(
        &self,
        key: &str,
        content: &mut impl Read,
        size: u64,
        attributes: Attributes,
        write: Arc<ConditionalWrite>,
    ) -> io::Result<()> {
        let part_bytes = PART_BYTES.max(size.div_ceil(MAX_PARTS));
        let options = PutMultipartOptions { attributes, ..PutMultipartOptions::default() };
        let upload = self.run(key, |client, path| async move { client.put_multipart_opts(&path, options).await })?;
        let mut upload = WriteMultipart::new_with_chunk_size(upload, part_bytes as usize);
        let mut outcome = Ok(());
        for _ in 0..size.div_ceil(part_bytes) {
            let part = read_part(content, part_bytes);
            (upload, outcome) = wait(async move {
                let room = upload.wait_for_capacity(PARTS_AT_ONCE).await.map_err(failure);
                let sent = room.and(part).map(|part| upload.put(part.into()));
                (upload, sent)
            });
            if outcome.is_err() {
                break;
            }
        }
        // Some stores that speak S3's protocol ignore the condition on the last request.
        if outcome.is_ok() && write.mode != PutMode::Overwrite {
            outcome = match self.unless_changed(key) {
                Ok(mode) if mode != write.mode => Err(io::ErrorKind::StaleNetworkFileHandle.into()),
                checked => checked.map(drop),
            };
        }
        if outcome.is_err() {
            // Parts that are left behind cost money, but the first error is the one to report.
            let _ = wait(upload.abort());
            return outcome;
        }
        wait(CONDITIONAL_WRITE.scope(write, upload.finish())).map(drop).map_err(failure)
    }

    /// Whether the object holds `content`, and perhaps what others have added since.
    fn starts_with(&self, key: &str, mut content: impl Read + Seek) -> io::Result<bool> {
        let Some(object) = self.find(key)? else { return Ok(false) };
        let mut stored = Download::start(object.into());
        content.rewind()?;
        loop {
            let own = read_part(&mut content, PART_BYTES)?;
            if own.is_empty() {
                return Ok(true);
            }
            if read_part(&mut stored, own.len() as u64)? != own {
                return Ok(false);
            }
        }
    }

    /// Copies each object that is still there, and removes it once its copy is known to be whole. This is safe to
    /// do again.
    pub fn rename(&self, renames: &[(String, String)]) -> io::Result<()> {
        let mut copies = Vec::new();
        for (from, to) in renames {
            copies.push(copy(self.client.clone(), self.path(from)?, self.path(to)?));
        }
        let outcomes: Vec<_> = wait(futures::stream::iter(copies).buffered(REQUESTS_AT_ONCE).try_collect())?;
        let mut copied = Vec::new();
        for ((from, to), outcome) in renames.iter().zip(outcomes) {
            match outcome {
                Copied::Whole => {}
                Copied::SourceIsGone => continue,
                Copied::Refused => {
                    let Some(file) = self.download(from)? else { continue };
                    self.upload(to, file, false, PutMode::Overwrite)?;
                }
            }
            copied.push(from);
        }
        self.remove(copied)
    }
}

fn read_part(content: &mut impl Read, bytes: u64) -> io::Result<Vec<u8>> {
    let mut part = Vec::with_capacity(bytes as usize);
    content.take(bytes).read_to_end(&mut part)?;
    Ok(part)
}

enum Copied {
    Whole,
    SourceIsGone,
    /// The store does not copy it by itself, as S3 does not above 5 GiB. It must be downloaded and uploaded.
    Refused,
}

async fn copy(client: Arc<dyn ObjectStore>, from: Path, to: Path) -> io::Result<Copied> {
    if let Err(error) = client.copy(&from, &to).await.map_err(failure) {
        // Stores differ in how they refuse to copy what is not there.
        return match none_if_missing(client.head(&from).await.map_err(failure))? {
            None => Ok(Copied::SourceIsGone),
            Some(_) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
            Some(_) => Ok(Copied::Refused),
        };
    }
    let started = Instant::now();
    loop {
        let options = GetOptions { head: true, ..GetOptions::default() };
        let Some(found) = none_if_missing(client.get_opts(&to, options).await.map_err(failure))? else {
            return Err(io::Error::other(format!("the store accepted a copy to {to}, and has no such object")));
        };
        let status = found.attributes.get(&Attribute::Metadata(COPY_STATUS.into())).map(|it| it.as_ref().to_owned());
        match status.as_deref() {
            None | Some("success") => return Ok(Copied::Whole),
            Some("pending") if started.elapsed() < COPY_TIMEOUT => {}
            Some(_) => return Ok(Copied::Refused),
        }
        tokio::time::sleep(started.elapsed().clamp(Duration::from_millis(50), Duration::from_secs(2))).await;
    }
}
