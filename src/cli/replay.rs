//! `weir replay`.

use weir::{Error, Result};
use weir_replay::Replay;

use super::io_error;

#[derive(clap::Args)]
pub struct ReplayArgs {
    #[command(flatten)]
    replay: Replay,
    /// Serve clients here; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7777")]
    listen: String,
    /// Send to one receiver or topic, append to a file, or print, in place of listening
    #[arg(long, value_name = "tcp://HOST:PORT|kafka://HOST:PORT/TOPIC|FILE|-", conflicts_with = "listen")]
    to: Option<String>,
}

pub fn command(ReplayArgs { mut replay, listen, to }: ReplayArgs) -> Result<()> {
    replay.open = Some(weir::open_for_replay);
    match to {
        Some(topic) if topic.starts_with("kafka://") => send_to_kafka(&replay, &topic),
        Some(target) if target.contains("://") && !target.starts_with("tcp://") => {
            let choices = "tcp://host:port, kafka://host:port/topic, a file or -";
            Err(Error::new(format!("cannot play to {target}: the target must be {choices}")))
        }
        Some(target) => replay.send_to(&target).map_err(io_error),
        None => {
            let server = replay.listen(&listen).map_err(io_error)?;
            eprintln!("listening on {}", server.address());
            server.run(|| {}).map_err(io_error)
        }
    }
}

#[cfg(feature = "kafka")]
fn send_to_kafka(replay: &Replay, topic: &str) -> Result<()> {
    let mut producer = weir::Producer::open(topic)?;
    let played = replay.send_each(|record| producer.send(record).map_err(std::io::Error::other));
    producer.flush()?;
    played.map_err(io_error)
}

#[cfg(not(feature = "kafka"))]
fn send_to_kafka(_: &Replay, _: &str) -> Result<()> {
    Err(weir::missing_feature("kafka"))
}
