//! `weir bench`: one job from a file, over a socket at full speed, and over a socket at a set rate.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use futures::StreamExt;
use indicatif::HumanCount;
use nix::sys::resource::{UsageWho, getrusage};
use serde::Serialize;
use weir::{Error, Latencies, Mode, Options, Percentiles, Result, ResultKind, Script, Session, Summary};
use weir_replay::{Rate, Replay};

use super::digest::Digest;
use super::failed_to;
use super::run::{Engine, read_script, runtime};
use super::sample::Kind;

/// The taxi job with no windows, so that its result does not depend on the clock.
const PASSENGERS: &str = "SELECT vendor, sum(passengers) FROM trips GROUP BY vendor";

const LATENCY_SECONDS: f64 = 3.0;

#[derive(clap::Args)]
pub struct BenchArgs {
    /// A job with one streaming query [default: the taxi and sensor jobs]
    #[arg(value_name = "JOB.sql", requires = "input")]
    job: Option<PathBuf>,
    /// The file to read in place of the job's stream
    #[arg(long, value_name = "FILE", requires = "job")]
    input: Option<PathBuf>,
    /// How many rows to generate for the built-in jobs
    #[arg(long, value_name = "N", default_value_t = 2_000_000, conflicts_with = "job", value_parser = clap::value_parser!(u64).range(1..))]
    rows: u64,
    /// The rows a second at which latency is measured; `max` leaves latency out
    #[arg(long, value_name = "N|max", default_value = "10000")]
    rate: Rate,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: Engine,
}

#[derive(Serialize)]
struct BenchReport {
    job: String,
    rows: u64,
    bytes: u64,
    file: Throughput,
    socket: Throughput,
    latency: Option<Latency>,
    /// Of this process so far, which also plays the feed.
    peak_memory_mb: f64,
    /// What the streamed results were found equal to.
    checked: &'static str,
}

#[derive(Serialize)]
struct Throughput {
    seconds: f64,
    rows_per_second: f64,
    mb_per_second: f64,
}

#[derive(Serialize)]
struct Latency {
    rows_per_second: f64,
    ms: Percentiles,
}

/// One run of the job.
struct Pass {
    digest: Digest,
    summary: Summary,
    time: Duration,
}

impl Pass {
    fn throughput(&self) -> Throughput {
        let seconds = self.time.as_secs_f64();
        let rows = self.summary.rows_read as f64;
        let bytes = self.summary.bytes_read as f64;
        Throughput { seconds, rows_per_second: rows / seconds, mb_per_second: bytes / 1e6 / seconds }
    }
}

pub fn command(arguments: BenchArgs) -> Result<()> {
    let rejects = tempfile::tempdir().map_err(failed_to("make a temporary directory"))?;
    let options = Options { rejects: Some(rejects.path().join("rejects")), ..arguments.engine.options() };
    let runtime = runtime(&options)?;
    let measure = |name: &str, script: Script, input: &Path| {
        let report = runtime.block_on(Bench { script, input, options: &options }.measure(name, arguments.rate))?;
        if !arguments.json {
            report.print();
        }
        Ok::<_, Error>(report)
    };
    let mut reports = Vec::new();
    if let (Some(job), Some(input)) = (&arguments.job, &arguments.input) {
        reports.push(measure(&job.to_string_lossy(), read_script(job)?, input)?);
    } else {
        let trips = Kind::Taxi.job().rsplit_once("\n\n").unwrap_or_default().0;
        let jobs = [
            ("taxi", Kind::Taxi, format!("{trips}{PASSENGERS}")),
            ("sensors", Kind::Sensors, Kind::Sensors.job().into()),
        ];
        for (name, kind, sql) in jobs {
            let sample = kind.temporary_file(arguments.rows).map_err(failed_to("write the sample"))?;
            reports.push(measure(name, Script::new(name, &sql), sample.path())?);
        }
    }
    if arguments.json {
        println!("{}", serde_json::to_string_pretty(&reports).map_err(failed_to("write the report"))?);
    }
    Ok(())
}

struct Bench<'a> {
    script: Script,
    input: &'a Path,
    options: &'a Options,
}

impl Bench<'_> {
    async fn measure(&self, name: &str, rate: Rate) -> Result<BenchReport> {
        let path = self.input.to_string_lossy().into_owned();
        let file = self.pass(Mode::Drain, path.clone(), None).await?;
        let socket = self.pass(Mode::Drain, self.serve(Rate::Max, None, Arc::default())?, None).await?;
        let latency = match rate {
            Rate::PerSecond(rate) => Some(self.latency(rate).await?),
            Rate::Max => None,
        };
        let peak = getrusage(UsageWho::RUSAGE_SELF).map_err(failed_to("measure memory"))?.max_rss() as f64;

        let batch = self.pass(Mode::Batch, path, None).await?;
        let follows_clock = self.script.text().to_lowercase().contains("_arrived");
        let (reference, checked) = if follows_clock {
            (None, "row counts only, as the result depends on the clock")
        } else if file.summary.rows_accepted == batch.summary.rows_accepted {
            (Some(&batch), "batch mode")
        } else {
            (Some(&file), "each other, as batch mode keeps the late rows")
        };
        for pass in [&file, &socket] {
            let has_same_result = reference.is_none_or(|reference| reference.digest.matches(&pass.digest));
            if pass.summary.rows_read != batch.summary.rows_read || !has_same_result {
                let cause = format!("{name} gives different results from the file, the socket and batch mode");
                let help =
                    "a job that uses the clock, rand(), or ties in an order can; otherwise this is a fault in weir";
                return Err(Error::new(cause).with_help(help));
            }
        }
        Ok(BenchReport {
            job: name.to_owned(),
            rows: file.summary.rows_read,
            bytes: file.summary.bytes_read,
            file: file.throughput(),
            socket: socket.throughput(),
            latency,
            peak_memory_mb: peak / if cfg!(target_os = "macos") { 1e6 } else { 1e3 },
            checked,
        })
    }

    /// Counts from when each row was due, and not from when it was sent, so that a stall shows.
    async fn latency(&self, rate: f64) -> Result<Latency> {
        let first_due = Arc::new(OnceLock::new());
        let location =
            self.serve(Rate::PerSecond(rate), Some((rate * LATENCY_SECONDS).ceil() as u64), first_due.clone())?;
        let mut latencies = Latencies::default();
        let mut counted = 0;
        let mut record = |rows_read: u64| {
            let elapsed = first_due.get().map_or(Duration::ZERO, Instant::elapsed);
            for row in counted..rows_read {
                let due = Duration::from_secs_f64(row as f64 / rate);
                latencies.record(elapsed.saturating_sub(due));
            }
            counted = rows_read;
        };
        self.pass(Mode::Drain, location, Some(&mut record)).await?;
        Ok(Latency { rows_per_second: rate, ms: latencies.percentiles() })
    }

    /// Starts a feed of the input, and gives its location.
    fn serve(&self, rate: Rate, limit: Option<u64>, first_due: Arc<OnceLock<Instant>>) -> Result<String> {
        let replay = Replay { files: vec![self.input.into()], rate: Some(rate), limit, ..Replay::default() };
        let server = replay.listen("127.0.0.1:0").map_err(failed_to("start the feed"))?;
        let location = format!("tcp://{}", server.address());
        std::thread::spawn(move || server.run(|| _ = first_due.set(Instant::now())));
        Ok(location)
    }

    /// Runs the job once. If there is an `on_result`, the job emits every change, and after each micro-batch
    /// `on_result` is told how many input rows have been read.
    async fn pass(&self, mode: Mode, location: String, mut on_result: Option<&mut dyn FnMut(u64)>) -> Result<Pass> {
        let prefer_changes = on_result.is_some();
        let started = Instant::now();
        let session =
            Session::new(Options { mode, stream_location: Some(location), prefer_changes, ..self.options.clone() })?;
        let mut run = session.run([self.script.clone()]);
        let mut digest = Digest::default();
        let mut rows = run.next().await.ok_or_else(|| Error::new("the job has no query"))??;
        if mode == Mode::Drain && rows.kind() == ResultKind::Bounded {
            return Err(
                Error::new("the job's first query reads no stream").with_help("declare its input with CREATE STREAM")
            );
        }
        while let Some(update) = rows.next_update().await.transpose()? {
            for batch in &update.batches {
                digest.add(batch, rows.kind())?;
            }
            if let Some(on_result) = &mut on_result {
                on_result(update.rows_read);
            }
        }
        let pass = Pass { digest, summary: session.summary(), time: started.elapsed() };
        // The next pass needs the lock on the job's checkpoint.
        session.stop();
        while run.next().await.is_some() {}
        Ok(pass)
    }
}

impl BenchReport {
    fn print(&self) {
        println!("{}: {} rows, {:.0} MB", self.job, HumanCount(self.rows), self.bytes as f64 / 1e6);
        for (name, it) in [("file", &self.file), ("socket", &self.socket)] {
            let rate = HumanCount(it.rows_per_second as u64).to_string();
            println!("  {name:8} {rate:>11} rows/s {:>6.0} MB/s {:>7.3} s", it.mb_per_second, it.seconds);
        }
        if let Some(Latency { rows_per_second, ms }) = &self.latency {
            println!(
                "  latency  p50 {:.2} ms, p99 {:.2} ms, max {:.2} ms, at {rows_per_second} rows/s",
                ms.p50, ms.p99, ms.max
            );
        }
        println!("  memory   {:.0} MB at the peak\n  checked  against {}", self.peak_memory_mb, self.checked);
    }
}
