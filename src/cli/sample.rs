//! Generated rows, in the layouts of New York's 2013 taxi trips and of a smart home's sensors.

use std::io::{self, BufWriter, Write};

use chrono::{DateTime, Timelike};
use clap::ValueEnum;
use fastrand::Rng;
use tempfile::NamedTempFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Taxi,
    Sensors,
}

/// 2025-05-01T08:00:00Z, in seconds.
const START: i64 = 1_746_086_400;

impl Kind {
    /// The job in `configs/`.
    pub fn job(self) -> &'static str {
        match self {
            Self::Taxi => include_str!("../../configs/taxi.sql"),
            Self::Sensors => include_str!("../../configs/sensors.sql"),
        }
    }

    /// Writes `rows` rows. The same count always gives the same rows.
    pub fn write(self, rows: u64, out: &mut impl Write) -> io::Result<()> {
        let mut out = BufWriter::with_capacity(1 << 20, out);
        let mut rng = Rng::with_seed(7);
        for row in 0..rows {
            match self {
                Self::Taxi => trip(&mut rng, &mut out)?,
                Self::Sensors => reading(row, rows, &mut rng, &mut out)?,
            }
        }
        out.flush()
    }

    pub fn temporary_file(self, rows: u64) -> io::Result<NamedTempFile> {
        let mut file = tempfile::Builder::new().prefix("weir-").suffix(".csv").tempfile()?;
        self.write(rows, &mut file)?;
        Ok(file)
    }
}

fn trip(rng: &mut Rng, out: &mut impl Write) -> io::Result<()> {
    let pickup = START + rng.i64(0..86_400);
    let seconds = 60 * rng.i64(2..45);
    let time = |seconds| DateTime::from_timestamp(seconds, 0).unwrap_or_default().naive_utc();
    let coordinates = |rng: &mut Rng| {
        format!("+4.0{}0000000E+001,-7.{}0000000E+001", rng.u32(660_000..830_000), rng.u32(3_920_000..4_020_000))
    };
    let (vendor, choices) = if rng.bool() { ("CMT", 6) } else { ("VTS", 10) };
    let passengers = [1, 1, 1, 1, 2, 3, 1, 4, 5, 6][rng.usize(..choices)];
    write!(
        out,
        "\"{:032x}\",\"1-{:032x}\",\"{}\",{},",
        rng.u128(..),
        rng.u128(..),
        time(pickup + seconds),
        coordinates(rng)
    )?;
    write!(
        out,
        "\"{:032X}\",\"{:032X}\",{passengers},\"{}\",{},",
        rng.u128(..),
        rng.u128(..),
        time(pickup),
        coordinates(rng)
    )?;
    writeln!(out, "1,,+{}.{:02}000000000000E+000,{seconds},\"{vendor}\"", rng.u32(1..10), rng.u32(..100))
}

fn reading(row: u64, rows: u64, rng: &mut Rng, out: &mut impl Write) -> io::Result<()> {
    // About 280 readings a second; fewer where that would not fill six minutes.
    let step = (360_000_000_000 / rows as i64).max(3_500_000);
    let time = DateTime::from_timestamp_nanos(START * 1_000_000_000 + row as i64 * step + rng.i64(0..step));
    let room = rng.u32(..6);
    let (kind, value) = match rng.u8(..4) {
        0 => ("temperature", f64::from(rng.u32(1960..2800) + 50 * room) / 100.0),
        1 => ("energy", rng.u32(2000..5000).into()),
        2 => ("humidity", rng.u32(40..80).into()),
        _ => ("light", rng.u32(10..1800).into()),
    };
    let hour = time.hour();
    let minute = time.minute();
    let second = time.second();
    let fraction = time.nanosecond() / 100;
    writeln!(
        out,
        "{kind},{}T{hour:02}:{minute:02}:{second:02}.{fraction:07}Z,{kind}{room},{room},{value}",
        time.date_naive()
    )
}
