//! TCP feeds, connected to or listened for.

use std::io;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use futures::FutureExt;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::connectors::backoff::Backoff;
use crate::connectors::source::chunk::LineBuffer;
use crate::connectors::source::{Ending, Event, InputId, SourceOutput};
use crate::open_files::max_senders;
use crate::{Error, Result};

/// How long a job with an end waits for a peer.
const TIMEOUT: Duration = Duration::from_secs(10);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(25);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// A peer that vanishes without closing is noticed after about 25 s.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(5)).with_retries(3);

/// How many connections may wait to be accepted. The system may allow fewer.
const LISTEN_BACKLOG: i32 = 4096;

/// How often a listener says that it holds senders back.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// How long a sender's first line may lack its end before the user is told.
const MAX_SILENCE: Duration = Duration::from_secs(8);

/// A permit for each sender that may be connected, shared by all listeners.
static SENDER_SLOTS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(max_senders()));

/// How a connection ended.
struct Closed {
    has_sent: bool,
    failure: Option<io::Error>,
}

impl Closed {
    fn warn_if_lost(&self, name: &str) {
        if let Some(error) = &self.failure {
            tracing::warn!("lost {name}: {error}");
        }
    }
}

pub async fn connect(address: String, output: SourceOutput) -> Result<()> {
    let name = format!("tcp://{address}");
    let started = Instant::now();
    let mut backoff = Backoff::new(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
    let mut announced = false;
    loop {
        match dial(&address).await {
            Ok(stream) => {
                if announced {
                    tracing::info!("connected to {name}");
                }
                let input = announce(&name, &output).await?;
                let closed = receive(stream, input, &name, &output).await?;
                if !output.read_options.follow {
                    let cut_off = |error| Err(Error::io(format_args!("read {name} to its end"), error));
                    return closed.failure.map_or(Ok(()), cut_off);
                }
                closed.warn_if_lost(&name);
                if closed.has_sent {
                    tracing::info!("{name} closed; reconnecting");
                    backoff.reset();
                }
                announced = closed.has_sent;
            }
            Err(error) if !output.read_options.follow && started.elapsed() >= TIMEOUT => {
                return Err(Error::io(format_args!("connect to {name} within 10 s"), error)
                    .with_help("start the feed first, or check the address"));
            }
            Err(error) if !announced => {
                tracing::info!("waiting for {name}: {error}");
                announced = true;
            }
            Err(_) => {}
        }
        sleep(backoff.next_delay()).await;
    }
}

async fn dial(address: &str) -> io::Result<TcpStream> {
    let stream = timeout(TIMEOUT / 2, TcpStream::connect(address)).await??;
    // Dialling a closed local port again and again can, by chance, connect a socket to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

/// Accepts senders. With an end, it stops once someone has sent and nobody still is.
///
/// Past the limit it accepts no more. They wait in the system's queue with what they have sent, so nothing is lost.
pub async fn listen(address: String, output: SourceOutput) -> Result<()> {
    let cannot_listen = |error| Error::io(format_args!("listen on {address}"), error);
    let listener = TcpListener::bind(&address).await.map_err(cannot_listen)?;
    SockRef::from(&listener).listen(LISTEN_BACKLOG).map_err(cannot_listen)?;
    tracing::info!("listening on {}", listener.local_addr().map_err(cannot_listen)?);
    let mut senders = JoinSet::new();
    let deadline = Instant::now() + TIMEOUT;
    let mut received = false;
    let mut next_warning = Instant::now();
    loop {
        if SENDER_SLOTS.available_permits() == 0 && next_warning <= Instant::now() {
            tracing::warn!(
                "{} senders are connected, which is the limit; new ones wait at {address} until one closes",
                max_senders()
            );
            next_warning = Instant::now() + WARNING_INTERVAL;
        }
        let may_end = !output.read_options.follow && senders.is_empty();
        tokio::select! {
            biased;
            Some(done) = senders.join_next() => received |= done??,
            accepted = accept(&listener) => match accepted {
                Ok(first) => {
                    for sender in announce_waiting(first, &listener, &output).await? {
                        senders.spawn(sender);
                    }
                }
                Err(error) => {
                    tracing::warn!("cannot accept a sender on {address}: {error}");
                    sleep(MAX_RETRY_DELAY).await;
                }
            },
            () = async {}, if may_end && received => return Ok(()),
            () = sleep_until(deadline), if may_end => {
                return Err(Error::in_data(format!("nobody sent to {address} within 10 s"))
                    .with_help("start the sender sooner, or run without --drain and --batch to wait for it"));
            }
        }
    }
}

/// A sender's connection, its address, and its place under the limit.
type Accepted = (TcpStream, SocketAddr, SemaphorePermit<'static>);

async fn accept(listener: &TcpListener) -> io::Result<Accepted> {
    let slot = SENDER_SLOTS.acquire().await.map_err(io::Error::other)?;
    let (stream, peer) = listener.accept().await?;
    Ok((stream, peer, slot))
}

/// Announces the `first` sender and all that wait behind it. Gives the work of reading each, which says whether it sent.
///
/// None is read until all are announced. After a pause each has a backlog, and the first would make the others' late.
async fn announce_waiting(
    first: Accepted,
    listener: &TcpListener,
    output: &SourceOutput,
) -> Result<Vec<impl Future<Output = Result<bool>> + use<>>> {
    let mut senders = Vec::new();
    let mut next = Some(first);
    while let Some((stream, peer, slot)) = next.take() {
        let name = format!("tcp://{peer}");
        let input = announce(&name, output).await?;
        let output = output.clone();
        senders.push(async move {
            let closed = receive(stream, input, &name, &output).await?;
            drop(slot);
            closed.warn_if_lost(&name);
            Ok::<_, Error>(closed.has_sent)
        });
        if senders.len() <= LISTEN_BACKLOG as usize {
            // Unconstrained, since tokio's budget for a task would make a waiting sender look like none.
            next = tokio::task::coop::unconstrained(accept(listener)).now_or_never().and_then(io::Result::ok);
        }
    }
    Ok(senders)
}

/// Makes a connection known as an input, which holds the watermark from now on.
async fn announce(name: &str, output: &SourceOutput) -> Result<InputId> {
    let input = output.open(name).await?;
    output.send(Event::CaughtUp(input)).await?;
    Ok(input)
}

/// Reads one connection to its end.
async fn receive(stream: TcpStream, input: InputId, name: &str, output: &SourceOutput) -> Result<Closed> {
    // This fails only on a socket that is already dead, which the first read reports.
    let _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);
    let mut buffer = LineBuffer::new(output.read_options.find_record_end.clone());
    let closed = forward(&stream, &mut buffer, input, name, output).await?;
    if let Some(chunk) = buffer.take_rest() {
        output.data(input, chunk).await?;
    }
    let is_whole = closed.failure.is_none() && !output.read_options.follow;
    output.send(Event::Ended(input, if is_whole { Ending::Complete } else { Ending::CutOff })).await?;
    Ok(closed)
}

/// Passes on the records of `stream` until it closes.
async fn forward(
    stream: &TcpStream,
    buffer: &mut LineBuffer,
    input: InputId,
    name: &str,
    output: &SourceOutput,
) -> Result<Closed> {
    let mut last_read = 0;
    // Set from the first byte until the first line end.
    let mut line_end_due = None;
    let failure = loop {
        if let Some(due) = line_end_due
            && timeout_at(due, stream.readable()).await.is_err()
        {
            tracing::warn!("waiting for {name} to end its first line; a row is read only once it has a line end");
            line_end_due = None;
        }
        if let Err(error) = stream.readable().await {
            break Some(error);
        }
        // Room in the channel comes first, so that a sender who must wait keeps its bytes in the system's buffer.
        let permit = output.sender.reserve().await.map_err(|_| Error::interrupted())?;
        let chunk = match stream.try_read_buf(buffer.buffer_to_fill(last_read)) {
            Ok(0) => break None,
            Ok(count) => {
                if last_read == 0 {
                    line_end_due = Some(Instant::now() + MAX_SILENCE);
                }
                last_read = count;
                buffer.take_records(count)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => buffer.shrink(),
            Err(error) => break Some(error),
        };
        if let Some(chunk) = chunk {
            line_end_due = None;
            permit.send(Ok(Event::Data(input, chunk, None, std::time::Instant::now())));
        }
    };
    Ok(Closed { has_sent: last_read > 0, failure })
}
