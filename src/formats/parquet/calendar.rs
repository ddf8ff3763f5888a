//! Dates and times that Spark 2 and Hive stored in Java's old calendar, which is Julian before 15 October 1582.
//!
//! As in Spark, such a value is *rebased*: it keeps the year, month, day and clock time that its writer saw.

use chrono::{DateTime, NaiveDate, Offset, TimeZone};
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{Array, ArrayData, ArrayRef, AsArray, make_array};
use datafusion::arrow::datatypes::{
    DataType, Date32Type, TimeUnit, TimestampMicrosecondType, TimestampMillisecondType,
};
use datafusion::parquet::basic::Type;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::FileMetaData;
use weir_decode::local_to_utc;

use crate::types::{DAY, SECOND, UTC, parse_zone};

/// 15 October 1582, in days since 1970.
const FIRST_GREGORIAN_DAY: i32 = -141_427;

/// Java's old time zones know no offset from before 1900, and use today's standard one there.
const START_OF_1900: i64 = -25_567 * DAY;

/// Which values of a file are in the old calendar.
#[derive(Clone, Debug)]
pub struct LegacyCalendar {
    has_dates: bool,
    has_int64_times: bool,
    has_int96_times: bool,
    /// The time zone of the program that wrote the file.
    zone: Tz,
}

impl LegacyCalendar {
    /// What the keys in a file's footer say. `None` if it is all in today's calendar.
    pub fn of(file: &FileMetaData) -> Result<Option<Self>, ParquetError> {
        let value = |key: &str| {
            let pair = file.key_value_metadata()?.iter().find(|pair| pair.key == key)?;
            Some(pair.value.as_deref().unwrap_or_default())
        };
        let is_of_spark_before = |release: [u32; 2]| match value("org.apache.spark.version") {
            Some(version) => version.split('.').map_while(|part| part.parse::<u32>().ok()).take(2).lt(release),
            // Spark has stored its version since 2.4, and its schema for longer. Other libraries copy the latter.
            None => {
                value("org.apache.spark.sql.parquet.row.metadata").is_some()
                    && file.created_by().is_some_and(|writer| writer.starts_with("parquet-mr"))
            }
        };
        let has_int64_times = is_of_spark_before([3, 0]) || value("org.apache.spark.legacyDateTime").is_some();
        let has_int96_times = is_of_spark_before([3, 1]) || value("org.apache.spark.legacyINT96").is_some();
        let has_dates = has_int64_times || value("writer.date.proleptic") == Some("false");
        if !has_dates && !has_int96_times {
            return Ok(None);
        }
        let zone = value("org.apache.spark.timeZone").and_then(|name| parse_zone(name).ok());
        let zone: Tz = zone.as_deref().unwrap_or(UTC).parse()?;
        Ok(Some(Self { has_dates, has_int64_times, has_int96_times, zone }))
    }

    /// `column` in today's calendar. `physical_types` gives the physical type of each of its leaves in turn.
    pub fn rebase(
        &self,
        column: &dyn Array,
        physical_types: &mut dyn Iterator<Item = Type>,
    ) -> Result<ArrayRef, ParquetError> {
        let data = column.to_data();
        if data.child_data().is_empty() {
            let is_int96 = physical_types.next() == Some(Type::INT96);
            return Ok(make_array(self.rebase_leaf(column, is_int96)));
        }
        let mut children = Vec::new();
        for child in data.child_data() {
            children.push(self.rebase(&make_array(child.clone()), physical_types)?.to_data());
        }
        Ok(make_array(data.into_builder().child_data(children).build()?))
    }

    fn rebase_leaf(&self, leaf: &dyn Array, is_int96: bool) -> ArrayData {
        let has_times = if is_int96 { self.has_int96_times } else { self.has_int64_times };
        match leaf.data_type() {
            DataType::Date32 if self.has_dates => {
                leaf.as_primitive::<Date32Type>().unary::<_, Date32Type>(rebase_day).into()
            }
            DataType::Timestamp(TimeUnit::Microsecond, Some(zone)) if has_times => {
                let times = leaf.as_primitive::<TimestampMicrosecondType>();
                let rebased = times.unary::<_, TimestampMicrosecondType>(|micros| self.rebase_time(micros));
                rebased.with_timezone(zone.clone()).into()
            }
            DataType::Timestamp(TimeUnit::Millisecond, Some(zone)) if has_times => {
                let rebase = |millis: i64| millis.checked_mul(1000).map_or(millis, |it| self.rebase_time(it) / 1000);
                let rebased =
                    leaf.as_primitive::<TimestampMillisecondType>().unary::<_, TimestampMillisecondType>(rebase);
                rebased.with_timezone(zone.clone()).into()
            }
            _ => leaf.to_data(),
        }
    }

    fn rebase_time(&self, micros: i64) -> i64 {
        if micros >= START_OF_1900 {
            return micros;
        }
        let local = micros.saturating_add(self.standard_offset());
        let day = rebase_day(local.div_euclid(DAY) as i32);
        let local = i64::from(day).saturating_mul(DAY).saturating_add(local.rem_euclid(DAY));
        DateTime::from_timestamp_micros(local).map_or(micros, |local| local_to_utc(local.naive_utc(), &self.zone))
    }

    /// The zone's offset in its winter, in microseconds.
    fn standard_offset(&self) -> i64 {
        let seasons = [1, 7].into_iter().filter_map(|month| NaiveDate::from_ymd_opt(2025, month, 15));
        let offsets = seasons.map(|day| self.zone.offset_from_utc_date(&day).fix().local_minus_utc());
        i64::from(offsets.min().unwrap_or(0)) * SECOND
    }
}

/// The day that has, in today's calendar, the date that `day` had in the old one. A leap day that only the old one
/// has becomes 1 March.
fn rebase_day(day: i32) -> i32 {
    /// From 1 March of the Julian year 0 to 1970.
    const DAYS_TO_1970: i64 = 719_470;
    const DAYS_IN_FOUR_YEARS: i64 = 1461;
    if day >= FIRST_GREGORIAN_DAY {
        return day;
    }
    // Years start in March here, so that a leap day is the last of its year.
    let quarter_days = 4 * (i64::from(day) + DAYS_TO_1970) + 3;
    let year = quarter_days.div_euclid(DAYS_IN_FOUR_YEARS);
    let day_of_year = quarter_days.rem_euclid(DAYS_IN_FOUR_YEARS) / 4;
    NaiveDate::from_ymd_opt(year as i32, 3, 1).map_or(day, |march| march.to_epoch_days() + day_of_year as i32)
}
