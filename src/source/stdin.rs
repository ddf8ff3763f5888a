//! Standard input.

use std::io;

use super::{Ending, Event, Outlet, chunk};
use crate::Result;

pub async fn read(outlet: Outlet) -> Result<()> {
    let input = outlet.open("standard input").await?;
    outlet.send(Event::CaughtUp(input)).await?;
    chunk::pump(|| Ok(io::stdin()), "standard input", input, &outlet).await?;
    outlet.send(Event::Ended(input, Ending::Complete)).await
}
