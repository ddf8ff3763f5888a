//! The TCP ends of a replay.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::context;
use crate::player::{self, Program};

/// Gives each client the files from their first row, at its own pace.
#[derive(Debug)]
pub struct Server {
    program: Arc<Program>,
    listener: TcpListener,
    address: SocketAddr,
}

enum Event {
    Accepted(io::Result<TcpStream>),
    Served(io::Result<()>),
}

/// `text` as `HOST:PORT`. A port alone is one of loopback.
pub fn full_address(text: &str) -> io::Result<String> {
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    let port: u16 = port.parse().map_err(|_| io::Error::other("write it as HOST:PORT"))?;
    Ok(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host }))
}

impl Server {
    pub(crate) fn bind(program: Program, address: &str) -> io::Result<Self> {
        let listener = full_address(address)
            .and_then(TcpListener::bind)
            .map_err(|error| context(format_args!("cannot listen on {address}"), error))?;
        Ok(Self { program: Arc::new(program), address: listener.local_addr()?, listener })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until a client has had it all and no other is still being served.
    ///
    /// `on_client` is called as each is accepted, which is when its first row is due.
    pub fn run(self, mut on_client: impl FnMut()) -> io::Result<()> {
        let (sender, events) = mpsc::channel();
        let listener = self.listener;
        let accepted = sender.clone();
        thread::spawn(move || {
            listener.incoming().try_for_each(|client| accepted.send(Event::Accepted(client))).is_ok()
        });
        let mut serving = 0;
        let mut completed = false;
        for event in &events {
            match event {
                Event::Accepted(Ok(client)) => {
                    on_client();
                    serving += 1;
                    let program = self.program.clone();
                    let served = sender.clone();
                    thread::spawn(move || served.send(Event::Served(serve(&program, client))).is_ok());
                }
                Event::Accepted(Err(error)) if is_hang_up(&error) => {}
                Event::Served(Err(error)) if is_hang_up(&error) => serving -= 1,
                Event::Served(Ok(())) => (serving, completed) = (serving - 1, true),
                Event::Accepted(Err(error)) | Event::Served(Err(error)) => return Err(error),
            }
            if completed && serving == 0 {
                break;
            }
        }
        // One more connection wakes the accepting thread, which then lets go of the port.
        drop(events);
        let _ = TcpStream::connect(self.address);
        Ok(())
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), BrokenPipe | ConnectionReset | ConnectionAborted | NotConnected | TimedOut)
}

/// Connects, waiting up to 10 s for the receiver to start.
pub fn dial(address: &str) -> io::Result<TcpStream> {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        match TcpStream::connect(full_address(address)?) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(50));
            }
            connected => return connected,
        }
    }
}

/// Plays to one peer. One that hung up without reading it all is an error.
pub fn serve(program: &Program, mut peer: TcpStream) -> io::Result<()> {
    peer.set_nodelay(true)?;
    player::play(program, &mut peer)?;
    peer.shutdown(Shutdown::Write)?;
    // Closing with the peer's bytes unread would reset the connection, and could cost it rows.
    peer.set_read_timeout(Some(Duration::from_millis(250)))?;
    match io::copy(&mut peer, &mut io::sink()) {
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => peer.take_error()?.map_or(Ok(()), Err),
    }
}
