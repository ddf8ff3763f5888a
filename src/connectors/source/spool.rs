//! A copy on disk of what can be read only once, so that a bounded query may read it again.

use std::collections::BTreeMap;
use std::fs::File;
use std::future::poll_fn;
use std::io::{Read, Write};
use std::sync::Arc;

use tempfile::{NamedTempFile, TempPath};

use super::{Chunk, Ending, Event, FileEntry, Framing, ReadOptions, Source};
use crate::formats::FormatOptions;
use crate::{Error, Result};

/// One temporary file for each input of a source. They are removed when this is dropped.
#[derive(Debug, Default)]
pub struct Spool {
    pub files: Vec<FileEntry>,
    paths: Vec<TempPath>,
    /// For each file, the chunks of messages that it consists of. A file of plain bytes has none.
    messages: Vec<Vec<SpooledMessages>>,
}

#[derive(Debug)]
struct SpooledMessages {
    bytes: usize,
    framing: Arc<Framing>,
}

/// The copy of an input that has not ended yet.
struct OpenCopy {
    name: Arc<str>,
    file: NamedTempFile,
    messages: Vec<SpooledMessages>,
}

impl Spool {
    /// Reads `source` to its end. Its messages are stored as lines of this `format`, so that columns can be inferred.
    pub async fn fill(mut source: Source, format: &FormatOptions) -> Result<Self> {
        let mut spool = Self::default();
        let mut open = BTreeMap::new();
        while let Some(event) = poll_fn(|cx| source.poll_next(cx)).await {
            match event? {
                Event::Opened(input, name) => {
                    let file = NamedTempFile::with_prefix("weir-").map_err(failed)?;
                    open.insert(input, OpenCopy { name, file, messages: Vec::new() });
                }
                Event::Data(input, chunk, ..) => {
                    let Some(copy) = open.get_mut(&input) else { continue };
                    chunk.with_lines(format, |lines| copy.file.write_all(lines)).flatten().map_err(failed)?;
                    if let Chunk::Messages(bytes, framing) = chunk
                        && framing.count() > 0
                    {
                        copy.messages.push(SpooledMessages { bytes: bytes.len(), framing });
                    }
                }
                Event::Failed(_, _, error) => return Err(error),
                Event::Lagging(_)
                | Event::CaughtUp(_)
                | Event::Skipped(..)
                | Event::Behind(..)
                | Event::Previewed(..)
                | Event::Checksummed(..) => {}
                Event::Ended(input, _) => {
                    if let Some(copy) = open.remove(&input) {
                        spool.add(copy)?;
                    }
                }
            }
        }
        // Partitions stay open when their source ends.
        for copy in open.into_values() {
            spool.add(copy)?;
        }
        Ok(spool)
    }

    fn add(&mut self, OpenCopy { name, file, messages }: OpenCopy) -> Result<()> {
        let mut entry = FileEntry::new(file.path().into(), &file.path().metadata().map_err(failed)?);
        entry.name = name;
        self.files.push(entry);
        self.paths.push(file.into_temp_path());
        self.messages.push(messages);
        Ok(())
    }

    /// Whether it holds messages, which must be [replayed](Self::replay) since the files do not show their framing.
    pub fn has_messages(&self) -> bool {
        self.messages.iter().any(|chunks| !chunks.is_empty())
    }

    /// A source that sends the messages again, in the chunks that they came in.
    pub fn replay(self: Arc<Self>, read_options: ReadOptions) -> Source {
        Source::spawn(read_options, async move |output| {
            for index in 0..self.files.len() {
                let input = output.open(&self.files[index].name).await?;
                let mut file = File::open(&self.paths[index]).map_err(failed)?;
                for chunk in &self.messages[index] {
                    let mut bytes = vec![0; chunk.bytes];
                    file.read_exact(&mut bytes).map_err(failed)?;
                    output.data(input, Chunk::Messages(bytes.into(), chunk.framing.clone())).await?;
                }
                output.send(Event::Ended(input, Ending::Complete)).await?;
            }
            Ok(())
        })
    }
}

fn failed(error: std::io::Error) -> Error {
    Error::io("keep a copy of the input", error).with_help("set TMPDIR to a directory with room for it")
}
