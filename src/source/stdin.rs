//! Standard input.

use std::io;

use super::chunk::{pump, send_lines};
use super::{Chunk, Ending, Event, Outlet};
use crate::Result;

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
