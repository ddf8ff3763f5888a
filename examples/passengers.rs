//! Streams the sample taxi trips through the library, and prints the passengers of each vendor.
//!
//! Run it from the project's root: `cargo run --example passengers`

use futures::TryStreamExt;
use weir::arrow::array::AsArray;
use weir::arrow::datatypes::Int64Type;
use weir::{Mode, Options, Session};

#[tokio::main]
async fn main() -> weir::Result<()> {
    // With the default mode the file would be tailed, and each change would be a new batch.
    let session = Session::new(Options { mode: Mode::Drain, ..Options::default() })?;
    session
        .execute(
            "CREATE STREAM trips (
               id STRING, revision STRING, dropoff TIMESTAMP, dropoff_lat DOUBLE, dropoff_lon DOUBLE,
               licence STRING, medallion STRING, passengers INT, pickup TIMESTAMP, pickup_lat DOUBLE,
               pickup_lon DOUBLE, rate_code INT, flag STRING, miles DOUBLE, seconds INT, vendor STRING
             ) WITH (location = 'configs/samples/taxi.csv')",
        )
        .await?;

    let mut rows = session.query("SELECT vendor, sum(passengers) FROM trips GROUP BY vendor").await?;
    while let Some(batch) = rows.try_next().await? {
        let (vendors, passengers) = (batch.column(0).as_string_view(), batch.column(1).as_primitive::<Int64Type>());
        for row in 0..batch.num_rows() {
            println!("{}: {}", vendors.value(row), passengers.value(row));
        }
    }
    println!("{} trips", session.summary().rows_read);
    Ok(())
}
