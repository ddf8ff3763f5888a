//! `weir demo`: a replay and a job, joined by a real socket.

use std::process::ExitCode;

use weir::{Mode, Options, Result, Script};
use weir_replay::{Rate, Replay};

use super::console::{Console, Credentials, Output};
use super::failed_to;
use super::sample::Kind;

const SECONDS: f64 = 10.0;

/// The most rows that are generated. A faster demo plays them again and again.
const MAX_GENERATED_ROWS: u64 = 20_000;

/// The most rows that are played, so that a rate which the machine cannot hold still ends soon.
const MAX_ROWS: u64 = if cfg!(debug_assertions) { 1_000_000 } else { 10_000_000 };

#[derive(clap::Args)]
pub struct DemoArgs {
    /// Passengers per taxi vendor each second, or average sensor readings per minute
    #[arg(default_value = "taxi")]
    kind: Kind,
    /// Rows a second, or `max`
    #[arg(long, value_name = "N|max", default_value = "200")]
    rate: Rate,
    #[command(flatten)]
    output: Output,
}

pub fn command(DemoArgs { kind, rate, output }: DemoArgs) -> Result<ExitCode> {
    let rows = match rate {
        Rate::PerSecond(rate) => ((rate * SECONDS) as u64).clamp(1, MAX_ROWS),
        Rate::Max => MAX_ROWS,
    };
    // Ten seconds are too few to open a browser in.
    let is_endless = output.ui.is_some() && std::io::IsTerminal::is_terminal(&std::io::stderr());
    let sample = kind.temporary_file(rows.min(MAX_GENERATED_ROWS)).map_err(failed_to("write the sample"))?;
    let replay = Replay {
        files: vec![sample.path().into()],
        rate: Some(rate),
        time_column: (kind == Kind::Sensors).then(|| "1".to_owned()),
        repeat: true,
        limit: (!is_endless).then_some(rows),
        ..Replay::default()
    };
    let server = replay.listen("127.0.0.1:0").map_err(failed_to("start the feed"))?;
    let location = format!("tcp://{}", server.address());
    std::thread::spawn(move || server.run(|| {}));

    let query = kind.job().rsplit("\n\n").next().unwrap_or_default();
    let amount = if is_endless { "generated rows until Ctrl-C".to_owned() } else { format!("{rows} generated rows") };
    eprintln!("Playing {amount} on {location}, and running:\n\n{query}");
    let mode = if is_endless { Mode::Follow } else { Mode::Drain };
    let options = Options { mode, stream_location: Some(location), ..Options::default() };
    Console::open(options, &output, Credentials::None)?.run_to_exit(vec![Script::new("demo", kind.job())], None)
}
