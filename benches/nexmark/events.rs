//! Writes Nexmark's events as `person.csv`, `auction.csv` and `bid.csv`: `nexmark_events DIRECTORY COUNT`.

use std::error::Error;
use std::path::Path;

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use nexmark::event::Event;

/// 2025-05-01T08:00:00Z, in milliseconds.
const START: u64 = 1_746_086_400_000;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, directory, count] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: nexmark_events DIRECTORY COUNT".into());
    };
    let open = |name| csv::Writer::from_path(Path::new(directory).join(name));
    let (mut people, mut auctions, mut bids) = (open("person.csv")?, open("auction.csv")?, open("bid.csv")?);
    let time = |millis: u64| {
        chrono::DateTime::from_timestamp_millis(millis as i64).unwrap_or_default().format("%F %T%.3f").to_string()
    };
    for event in
        EventGenerator::new(NexmarkConfig { base_time: START, ..NexmarkConfig::default() }).take(count.parse()?)
    {
        match event {
            Event::Person(it) => people.serialize((
                it.id,
                it.name,
                it.email_address,
                it.credit_card,
                it.city,
                it.state,
                time(it.date_time),
                it.extra,
            ))?,
            Event::Auction(it) => auctions.serialize((
                it.id,
                it.item_name,
                it.description,
                it.initial_bid,
                it.reserve,
                time(it.date_time),
                time(it.expires),
                it.seller,
                it.category,
                it.extra,
            ))?,
            Event::Bid(it) => {
                bids.serialize((it.auction, it.bidder, it.price, it.channel, it.url, time(it.date_time), it.extra))?
            }
        }
    }
    Ok([people, auctions, bids].iter_mut().try_for_each(csv::Writer::flush)?)
}
