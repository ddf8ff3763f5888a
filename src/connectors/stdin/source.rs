//! Standard input.

use std::io;

use crate::Result;
use crate::connectors::source::chunk::{pump, send_lines};
use crate::connectors::source::{Chunk, Ending, Event, Outlet};

const NAME: &str = "standard input";

pub async fn read(outlet: Outlet) -> Result<()> {
    let input = outlet.open(NAME).await?;
    outlet.send(Event::CaughtUp(input)).await?;
    let reading = outlet.reading.clone();
    let work = move |send: &dyn Fn(Chunk) -> io::Result<()>| {
        send_lines(reading.coding.open(io::stdin(), "")?, reading.cut, send)?.map_or(Ok(()), send)
    };
    pump(work, NAME, input, &outlet).await?;
    outlet.send(Event::Ended(input, Ending::Complete)).await
}
