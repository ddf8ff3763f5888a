//! The text that is written for numbers and times, against Arrow's own.

use std::sync::Arc;

use fastrand::Rng;
use weir::arrow::array::{
    ArrayRef, BooleanArray, Date32Array, Decimal128Array, Int8Array, Int64Array, RecordBatch, StringViewArray,
    TimestampMicrosecondArray,
};
use weir::arrow::util::display::array_value_to_string;
use weir::{TextFormat, TextWriter};

/// Numbers of every length, with round ones and their neighbours, and some NULLs.
fn numbers() -> Vec<Option<i64>> {
    let mut rng = Rng::with_seed(1);
    let mut numbers = vec![None, Some(i64::MIN), Some(i64::MAX)];
    for round in (0..=18).map(|digits| 10_i64.pow(digits)) {
        numbers.extend([round - 1, round, round + 1, -round].map(Some));
        numbers.extend((0..40).map(|_| Some(rng.i64(-round..round))));
        numbers.extend((0..10).map(|_| Some(rng.i64(-round..round) / 1000 * 1000)));
        numbers.push(None);
    }
    numbers
}

fn columns() -> Vec<ArrayRef> {
    let up_to = |limit: i64| numbers().into_iter().map(move |number| Some(number? % limit));
    let mut columns: Vec<ArrayRef> = vec![
        Arc::new(Int64Array::from(numbers())),
        Arc::new(up_to(128).map(|number| Some(number? as i8)).collect::<Int8Array>()),
        Arc::new(up_to(2).map(|number| Some(number? == 0)).collect::<BooleanArray>()),
        Arc::new(up_to(4_000_000).map(|day| Some(day? as i32)).collect::<Date32Array>()),
    ];
    for scale in [0, 2, 8, 9] {
        let decimals: Decimal128Array = numbers().into_iter().map(|number| Some(3 * i128::from(number?))).collect();
        columns.push(Arc::new(decimals.with_precision_and_scale(38, scale).unwrap()));
    }
    // Arrow knows no daylight saving time after 2099.
    let far = 10_i64.pow(18);
    let near = 4 * 10_i64.pow(15);
    for (zone, limit) in [(None, far), (Some("+00:00"), far), (Some("-03:30"), far), (Some("Europe/London"), near)] {
        columns.push(Arc::new(up_to(limit).collect::<TimestampMicrosecondArray>().with_timezone_opt(zone)));
    }
    columns
}

fn lines(format: TextFormat, column: &ArrayRef) -> Vec<String> {
    let batch = RecordBatch::try_from_iter([("a", column.clone()), ("b", column.clone())]).unwrap();
    let mut text = Vec::new();
    TextWriter::new(format, batch.schema()).rows(&batch, &mut text).unwrap();
    String::from_utf8(text).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn numbers_and_times_are_written_as_arrow_writes_them() {
    for column in columns().iter().map(|column| column.slice(1, column.len() - 1)) {
        let csv = lines(TextFormat::Delimited(b','), &column);
        let json = lines(TextFormat::JsonLines, &column);
        let cells = weir::cell_text(&column).unwrap();
        for row in 0..column.len() {
            let text = array_value_to_string(&column, row).unwrap();
            assert_eq!(cells[row].as_deref().unwrap_or_default(), text);
            assert_eq!(csv[row], format!("{text},{text}"));
            let value = match text.as_str() {
                "" => "null".to_owned(),
                _ if column.data_type().is_temporal() => format!("\"{text}\""),
                _ => text,
            };
            assert_eq!(json[row], format!("{{\"a\":{value},\"b\":{value}}}"));
        }
    }
}

#[test]
fn a_special_byte_is_found_anywhere_in_a_short_text() {
    for special in [",", "\"", "\\", "\t", "é"] {
        let with_start = |before| ["", "y", "yyyyy"].map(|after| "x".repeat(before) + special + after);
        let texts: Vec<_> = (0..14).flat_map(with_start).collect();
        let column: ArrayRef = Arc::new(StringViewArray::from_iter_values(&texts));
        let csv = lines(TextFormat::Delimited(b','), &column);
        let json = lines(TextFormat::JsonLines, &column);
        for (row, text) in texts.iter().enumerate() {
            let is_quoted = ",\"".contains(special);
            let cell = if is_quoted { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.clone() };
            assert_eq!(csv[row], format!("{cell},{cell}"));
            assert_eq!(json[row], serde_json::json!({ "a": text, "b": text }).to_string());
        }
    }
}
