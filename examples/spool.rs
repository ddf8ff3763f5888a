//! A connector for `spool://DIRECTORY`: a queue of numbered files, which one job writes and any number read.
//!
//! Run it with `cargo run --example spool -- SQL`, where the SQL has tables or streams at such a location.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};
use weir::connectors::*;
use weir::{Error, Options, Result, Session, TextFormat, TextWriter};

#[tokio::main]
async fn main() -> Result<()> {
    let mut options = Options::default();
    options.connectors.register(SpoolConnector)?;
    Session::new(options)?.execute(std::env::args().nth(1).unwrap_or_default().as_str()).await
}

/// Makes the tables at `spool://` locations.
pub struct SpoolConnector;

impl Connector for SpoolConnector {
    fn schemes(&self) -> &[&str] {
        &["spool"]
    }

    fn table(&self, spec: &TableSpec) -> Result<Arc<dyn ExternalTable>> {
        Ok(Arc::new(Spool(spec.path().into())))
    }
}

#[derive(Clone)]
struct Spool(PathBuf);

/// The file of one write, which is named for its number. The rows and their marker appear in one rename.
#[derive(Serialize, Deserialize)]
struct Segment {
    marker: CommitMarker,
    rows: Vec<String>,
}

impl fmt::Display for Spool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "spool://{}", self.0.display())
    }
}

impl Spool {
    fn read(&self, number: u64) -> Result<Option<Segment>> {
        match fs::read(self.0.join(number.to_string())) {
            Ok(json) => serde_json::from_slice(&json).map_err(|error| Error::io(format!("read {self}"), error)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::io(format!("read {self}"), error)),
        }
    }

    fn write(&self, segment: &Segment) -> io::Result<()> {
        fs::create_dir_all(&self.0)?;
        fs::write(self.0.join("draft"), serde_json::to_vec(segment)?)?;
        fs::File::open(self.0.join("draft"))?.sync_all()?;
        fs::rename(self.0.join("draft"), self.0.join(segment.marker.writes.to_string()))?;
        fs::File::open(&self.0)?.sync_all()
    }

    fn count(&self) -> u64 {
        (1_u64..).take_while(|number| self.0.join(number.to_string()).exists()).count() as u64
    }
}

#[async_trait]
impl ExternalTable for Spool {
    fn capabilities(&self) -> Capabilities {
        Capabilities::TOPIC
    }

    /// A position is the job that wrote the spool, a segment's number, and how many of its rows have been sent.
    async fn stream(&self, mut context: SourceContext) -> Result<()> {
        let mut partition = context.open_partitions(&["spool"]).await?.remove(0);
        let start: Option<(String, u64, usize)> = partition.start_position()?;
        let (writer, mut number, mut sent) = start.unwrap_or((String::new(), 1, 0));
        loop {
            let spool = self.clone();
            let segment = tokio::task::spawn_blocking(move || spool.read(number)).await??;
            if sent > 0 && segment.as_ref().is_none_or(|segment| segment.marker.job != writer) {
                return Err(Error::new(format!("{self} is not the spool that this job has read")));
            }
            if let Some(Segment { marker, rows }) = segment {
                let positions = (1_usize..).map(|row| (marker.job.as_str(), number, row));
                let messages: Vec<_> = rows.iter().zip(positions).skip(sent).collect();
                partition.send_messages(&messages).await?;
                number += 1;
                sent = 0;
            } else if context.follows() {
                partition.caught_up().await?;
                tokio::time::sleep(Duration::from_millis(20)).await;
            } else {
                return partition.caught_up().await;
            }
        }
    }

    fn stream_sink(&self, table: &SinkTable) -> Result<Box<dyn TwoPhaseSink>> {
        if table.is_updating {
            return Err(Error::new(format!("{self} cannot take a result whose rows change")));
        }
        Ok(Box::new(self.clone()))
    }
}

impl TwoPhaseSink for Spool {
    fn id(&self) -> SinkId {
        SinkId::of_url(self)
    }

    fn last_committed(&self, _checkpoint: &Path) -> Result<Option<CommitMarker>> {
        Ok(self.read(self.count())?.map(|segment| segment.marker))
    }

    /// Nothing is staged: the checkpoint keeps the rows until they are committed.
    fn prepare(&self, table: &SinkTable, write: SinkWrite, _: &CommitMarker, _: &mut SinkState) -> Result<Prepared> {
        let writer = TextWriter::new(TextFormat::Delimited(b','), table.schema.clone());
        let mut rows = Vec::new();
        for batch in write.changes.inserted() {
            let batch = batch?;
            for row in 0..batch.num_rows() {
                let mut text = Vec::new();
                writer.rows(&batch.slice(row, 1), &mut text)?;
                rows.push(String::from_utf8_lossy(&text).into_owned());
            }
        }
        Prepared::new("spool", rows, Vec::new())
    }

    fn commit(&self, prepared: &Prepared, marker: &CommitMarker) -> Result<Vec<RefusedRow>> {
        if self.count() + 1 < marker.writes {
            return Err(Error::new(format!("{self} no longer holds what this job wrote")));
        }
        let segment = Segment { marker: marker.clone(), rows: prepared.description("spool")? };
        self.write(&segment).map_err(|error| Error::io(format!("write {self}"), error))?;
        Ok(Vec::new())
    }

    fn roll_back(&self, _job: &str, _checkpoint: &Path) -> Result<()> {
        let remove = |number: u64| fs::remove_file(self.0.join(number.to_string()));
        (1..=self.count()).rev().try_for_each(remove).map_err(|error| Error::io(format!("empty {self}"), error))
    }
}
