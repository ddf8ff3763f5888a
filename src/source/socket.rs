//! TCP feeds, connected to or listened for.

use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::chunk::Gatherer;
use super::{Ending, Event, Outlet};
use crate::{Error, Result};

/// How long a job with an end waits for a peer.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(25);
const LAST_RETRY: Duration = Duration::from_secs(1);

/// A peer that vanishes without closing is noticed after about 25 s.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(5)).with_retries(3);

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
                let received = receive(stream, &name, &outlet).await?;
                if !outlet.reading.follow {
                    return Ok(());
                }
                if received {
                    tracing::info!("{name} closed; reconnecting");
                    retry = FIRST_RETRY;
                }
                announced = received;
            }
            Err(error) if !outlet.reading.follow && started.elapsed() >= PATIENCE => {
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
    let stream = timeout(PATIENCE / 2, TcpStream::connect(address)).await??;
    // Dialling a closed local port again and again can, by chance, connect a socket to itself.
    match stream.local_addr()? == stream.peer_addr()? {
        true => Err(io::ErrorKind::ConnectionRefused.into()),
        false => Ok(stream),
    }
}

/// Accepts senders. With an end, it stops once someone has sent and nobody still is.
pub async fn listen(address: String, outlet: Outlet) -> Result<()> {
    let cannot_listen = |error| Error::io(format_args!("listen on {address}"), error);
    let listener = TcpListener::bind(&address).await.map_err(cannot_listen)?;
    tracing::info!("listening on {}", listener.local_addr().map_err(cannot_listen)?);
    let mut senders = JoinSet::new();
    let (deadline, mut received) = (Instant::now() + PATIENCE, false);
    loop {
        let may_end = !outlet.reading.follow && senders.is_empty();
        tokio::select! {
            biased;
            Some(done) = senders.join_next() => received |= done??,
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => {
                    let outlet = outlet.clone();
                    senders.spawn(async move { receive(stream, &format!("tcp://{peer}"), &outlet).await });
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

/// Reads one connection to its end, and says whether it carried anything.
async fn receive(mut stream: TcpStream, name: &str, outlet: &Outlet) -> Result<bool> {
    // This fails only on a socket that is already dead, which the first read reports.
    let _ = SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE);
    let input = outlet.open(name).await?;
    outlet.send(Event::CaughtUp(input)).await?;
    let mut gatherer = Gatherer::new(outlet.reading.cut.clone());
    let mut last_read = 0;
    let failure = loop {
        match stream.read_buf(gatherer.room(last_read)).await {
            Ok(0) => break None,
            Ok(count) => last_read = count,
            Err(error) => break Some(error),
        }
        if let Some(chunk) = gatherer.take_records(last_read) {
            outlet.data(input, chunk).await?;
        }
    };
    if let Some(chunk) = gatherer.take_rest() {
        outlet.data(input, chunk).await?;
    }
    let whole = failure.is_none() && !outlet.reading.follow;
    outlet.send(Event::Ended(input, if whole { Ending::Complete } else { Ending::Cut })).await?;
    match failure {
        Some(error) if !outlet.reading.follow => return Err(Error::io(format_args!("read {name} to its end"), error)),
        Some(error) => tracing::warn!("lost {name}: {error}"),
        None => {}
    }
    Ok(last_read > 0)
}
