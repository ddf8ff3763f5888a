//! TCP feeds, connected to or listened for.

use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::connectors::source::chunk::Gatherer;
use crate::connectors::source::{Ending, Event, InputId, Outlet};
use crate::open_files::max_senders;
use crate::{Error, Result};

/// How long a job with an end waits for a peer.
const TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LAST_RETRY: Duration = Duration::from_secs(1);

/// A peer that vanishes without closing is noticed after about 25 s.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(5)).with_retries(3);

/// How many connections may wait to be accepted. The system may allow fewer.
const LISTEN_BACKLOG: i32 = 4096;

/// How often a listener says that it holds senders back.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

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

pub async fn connect(address: String, outlet: Outlet) -> Result<()> {
    let name = format!("tcp://{address}");
    let started = Instant::now();
    let (mut retry, mut announced) = (FIRST_RETRY, false);
    loop {
        match dial(&address).await {
            Ok(stream) => {
                if announced {
                    tracing::info!("connected to {name}");
                }
                let closed = receive(stream, &name, &outlet).await?;
                if !outlet.reading.follow {
                    let cut_off = |error| Err(Error::io(format_args!("read {name} to its end"), error));
                    return closed.failure.map_or(Ok(()), cut_off);
                }
                closed.warn_if_lost(&name);
                if closed.has_sent {
                    tracing::info!("{name} closed; reconnecting");
                    retry = FIRST_RETRY;
                }
                announced = closed.has_sent;
            }
            Err(error) if !outlet.reading.follow && started.elapsed() >= TIMEOUT => {
                return Err(Error::io(format_args!("connect to {name} within 10 s"), error)
                    .with_help("start the feed first, or check the address"));
            }
            Err(error) if !announced => {
                tracing::info!("waiting for {name}: {error}");
                announced = true;
            }
            Err(_) => {}
        }
        sleep(retry).await;
        retry = LAST_RETRY.min(2 * retry);
    }
}

async fn dial(address: &str) -> io::Result<TcpStream> {
    let stream = timeout(TIMEOUT / 2, TcpStream::connect(address)).await??;
    // Dialling a closed local port again and again can, by chance, connect a socket to itself.
    match stream.local_addr()? == stream.peer_addr()? {
        true => Err(io::ErrorKind::ConnectionRefused.into()),
        false => Ok(stream),
    }
}

/// Accepts senders. With an end, it stops once someone has sent and nobody still is.
///
/// Past the limit it accepts no more. They wait in the system's queue with what they have sent, so nothing is lost.
pub async fn listen(address: String, outlet: Outlet) -> Result<()> {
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
        let may_end = !outlet.reading.follow && senders.is_empty();
        let accept = async { (SENDER_SLOTS.acquire().await, listener.accept().await) };
        tokio::select! {
            biased;
            Some(done) = senders.join_next() => received |= done??,
            (slot, accepted) = accept => match accepted {
                Ok((stream, peer)) => {
                    let outlet = outlet.clone();
                    senders.spawn(async move {
                        let name = format!("tcp://{peer}");
                        let closed = receive(stream, &name, &outlet).await?;
                        drop(slot);
                        closed.warn_if_lost(&name);
                        Ok::<_, Error>(closed.has_sent)
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a sender on {address}: {error}");
                    sleep(LAST_RETRY).await;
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

/// Reads one connection to its end.
async fn receive(stream: TcpStream, name: &str, outlet: &Outlet) -> Result<Closed> {
    // This fails only on a socket that is already dead, which the first read reports.
    let _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);
    let input = outlet.open(name).await?;
    outlet.send(Event::CaughtUp(input)).await?;
    let mut gatherer = Gatherer::new(outlet.reading.cut.clone());
    let closed = forward(&stream, &mut gatherer, input, outlet).await?;
    if let Some(chunk) = gatherer.take_rest() {
        outlet.data(input, chunk).await?;
    }
    let is_whole = closed.failure.is_none() && !outlet.reading.follow;
    outlet.send(Event::Ended(input, if is_whole { Ending::Complete } else { Ending::Cut })).await?;
    Ok(closed)
}

/// Passes on the records of `stream` until it closes.
async fn forward(stream: &TcpStream, gatherer: &mut Gatherer, input: InputId, outlet: &Outlet) -> Result<Closed> {
    let mut last_read = 0;
    let failure = loop {
        if let Err(error) = stream.readable().await {
            break Some(error);
        }
        // Room in the channel comes first, so that a sender who must wait keeps its bytes in the system's buffer.
        let permit = outlet.sender.reserve().await.map_err(|_| Error::interrupted())?;
        let chunk = match stream.try_read_buf(gatherer.room(last_read)) {
            Ok(0) => break None,
            Ok(count) => {
                last_read = count;
                gatherer.take_records(count)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => gatherer.shrink(),
            Err(error) => break Some(error),
        };
        if let Some(chunk) = chunk {
            permit.send(Ok(Event::Data(input, chunk, std::time::Instant::now())));
        }
    };
    Ok(Closed { has_sent: last_read > 0, failure })
}
