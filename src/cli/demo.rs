//! `weir demo`: a replay and a job, joined by a real socket.

use std::process::ExitCode;

use weir::{Mode, Options, Result, Script};
use weir_replay::{Rate, Replay};

use super::failed_to;
use super::print::Format;
use super::run::Console;
use super::sample::Kind;

const SECONDS: f64 = 10.0;

/// The most rows that are generated. A faster demo plays them in laps.
const LAP_ROWS: u64 = 20_000;

/// The most rows that are played, so that a rate which the machine cannot hold still ends soon.
const MOST_ROWS: u64 = if cfg!(debug_assertions) { 1_000_000 } else { 10_000_000 };

#[derive(clap::Args)]
pub struct Arguments {
    /// Passengers per taxi vendor each second, or average sensor readings per minute
    #[arg(default_value = "taxi")]
    kind: Kind,
    /// Rows a second, or `max`
    #[arg(long, value_name = "N|max", default_value = "200")]
    rate: Rate,
    /// Of standard output [default: table on a terminal, else csv]
    #[arg(long)]
    format: Option<Format>,
}

pub fn command(Arguments { kind, rate, format }: Arguments) -> Result<ExitCode> {
    let rows = match rate {
        Rate::PerSecond(rate) => ((rate * SECONDS) as u64).clamp(1, MOST_ROWS),
        Rate::Max => MOST_ROWS,
    };
    let sample = kind.temporary_file(rows.min(LAP_ROWS)).map_err(failed_to("write the sample"))?;
    let replay = Replay {
        files: vec![sample.path().into()],
        rate: Some(rate),
        time_column: (kind == Kind::Sensors).then(|| "1".to_owned()),
        repeat: true,
        limit: Some(rows),
        ..Replay::default()
    };
    let server = replay.listen("127.0.0.1:0").map_err(failed_to("start the feed"))?;
    let location = format!("tcp://{}", server.address());
    std::thread::spawn(move || server.run(|| {}));

    let query = kind.job().rsplit("\n\n").next().unwrap_or_default();
    eprintln!("Playing {rows} generated rows on {location}, and running:\n\n{query}");
    let options = Options { mode: Mode::Drain, stream_location: Some(location), ..Options::default() };
    Console::open(options, format)?.run_to_exit(vec![Script::new("demo", kind.job())], None)
}
