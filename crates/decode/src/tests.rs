//! Seeded comparisons with the `csv` crate and the standard library, on each instruction set.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float32Type, Float64Type, Int64Type, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef};
use arrow_schema::{DataType, TimeUnit};
use fastrand::Rng;
use fearless_simd::Level;

use crate::*;

fn levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let narrower =
        [best.as_sse2().map(Level::Sse2), best.as_sse4_2().map(Level::Sse4_2), best.as_avx2().map(Level::Avx2)];
    #[cfg(not(target_arch = "x86_64"))]
    let narrower: [Option<Level>; 0] = [];
    narrower.into_iter().flatten().chain([best]).collect()
}

fn text_of(rng: &mut Rng, pieces: &[&str], max: usize) -> String {
    (0..rng.usize(..=max)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
}

fn reference(text: &str) -> Vec<Vec<String>> {
    let mut reader = ::csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text.as_bytes());
    reader.records().map(|record| record.unwrap().iter().map(String::from).collect()).collect()
}

/// Feeds `text` in random pieces, and returns the rows and the text of the bad records.
fn decode_in_pieces(text: &str, width: usize, level: Level, rng: &mut Rng) -> (Vec<Vec<String>>, Vec<String>) {
    decode_as(text, &Layout::of_all_cells(Syntax::CSV, width, Width::Exact), level, rng)
}

fn decode_as(text: &str, layout: &Layout, level: Level, rng: &mut Rng) -> (Vec<Vec<String>>, Vec<String>) {
    let mut decoder = CsvDecoder::new(vec![DataType::Utf8View; layout.width], Notation::default(), false);
    decoder.level = level;
    let mut rows = Vec::new();
    let mut bad = Vec::new();
    let mut lines = 0;
    let mut start = 0;
    let mut end = 0;
    let max = 1 << rng.u32(..13);
    while end < text.len() {
        end = text.len().min(end + rng.usize(1..=max));
        let block = &text.as_bytes()[start..end];
        let decoded = decoder.decode(block, layout, end == text.len()).unwrap();
        for column in &decoded.columns {
            column.to_data().validate_full().unwrap();
        }
        let cell = |column: &ArrayRef, row| column.as_string_view().value(row).to_owned();
        rows.extend(
            (0..decoded.rows.len()).map(|row| decoded.columns.iter().map(|column| cell(column, row)).collect()),
        );
        bad.extend(decoded.bad.iter().map(|bad| String::from_utf8_lossy(bad.span.of(block)).into_owned()));
        start += decoded.consumed;
        lines += decoded.lines;
    }
    assert_eq!((start, lines), (text.len(), count_lines(text.as_bytes())), "{text:?}");
    (rows, bad)
}

#[test]
fn well_formed_text_reads_as_the_csv_crate_reads_it() {
    for seed in 0..400 {
        let mut rng = Rng::with_seed(seed);
        let width = rng.usize(1..20);
        let mut text = String::new();
        for _ in 0..rng.usize(1..40) {
            let mut cells: Vec<_> = (0..width)
                .map(|_| match rng.u8(..4) {
                    0 => format!("\"{}\"", text_of(&mut rng, &["a", ",", "\"\"", "\n", "\r\n", "é", "long words "], 9)),
                    1 => String::new(),
                    _ => format!("x{}", text_of(&mut rng, &["b", "7", " c", "\"", "日本"], 6)),
                })
                .collect();
            cells[rng.usize(..width)] = "y".into();
            text += &(cells.join(",") + ["\n", "\r\n", "\r", "\n\n"][rng.usize(..4)]);
        }
        text.push('\n');
        for level in levels() {
            assert_eq!(decode_in_pieces(&text, width, level, &mut rng), (reference(&text), vec![]), "seed {seed}");
        }
    }
}

#[test]
fn damaged_text_reads_the_same_wherever_it_is_cut() {
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let text = text_of(&mut rng, &["a", "bc", " ", ",", ",", "\"", "\n", "\n", "\r\n", "\r", "d,e\n"], 900) + "\n";
        let want = decode_in_pieces(&text, 2, Level::new(), &mut rng);
        for level in levels() {
            assert_eq!(decode_in_pieces(&text, 2, level, &mut rng), want, "seed {seed}");
        }
    }
}

#[test]
fn the_bytewise_index_agrees_with_the_simd_index() {
    let other_quote = Layout::of_all_cells(Syntax { quote: b'\'', ..Syntax::CSV }, 2, Width::Exact);
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let text = text_of(&mut rng, &["a", "bc", ",", ",", "\"", "\n", "\n", "\r\n", "\r", "d,e\n"], 300) + "\n";
        let want = format!("{:?}", decode_in_pieces(&text, 2, Level::new(), &mut rng)).replace("\\\"", "'");
        let got = decode_as(&text.replace('"', "'"), &other_quote, Level::new(), &mut rng);
        assert_eq!(format!("{got:?}"), want, "seed {seed}");
    }
}

#[test]
fn halves_round_away_from_zero() {
    let cases = [("1.005", 101), ("-1.005", -101), ("1.0049", 100), (".995", 100), ("5e-3", 1), ("5e-9", 0)];
    for (text, want) in cases {
        assert_eq!(crate::number::parse_rounded(text.as_bytes(), 2), Some(want), "{text}");
    }
    assert_eq!(crate::number::parse_rounded(b"1.00x", 2), None);
}

#[test]
fn a_stray_quote_costs_its_own_line() {
    let text = "1,pipe 3\"\n2,\"valve\n3,tap\n4,\"hose\"\n5,\"a\"b\n6,\"open\n7,end\n";
    let (rows, bad) = decode_in_pieces(text, 2, Level::new(), &mut Rng::with_seed(1));
    assert_eq!(rows, [["1", "pipe 3\""], ["3", "tap"], ["4", "hose"], ["7", "end"]]);
    assert_eq!(bad, ["2,\"valve", "5,\"a\"b", "6,\"open"]);
}

#[test]
fn the_guessed_boundary_avoids_quoted_line_breaks() {
    let record = "7,\"up\n8,down \"\"x\"\",\n9,end\"\n";
    let text = record.repeat(4);
    for end in record.len()..text.len() {
        let guess = Syntax::CSV.likely_record_end(&text.as_bytes()[3..end]).unwrap() + 3;
        assert_eq!(guess % record.len(), 0, "cut at {end}");
    }
}

/// Converts one cell, with room after it so that the wide loads are used.
fn convert(text: &str, data_type: DataType) -> Option<ArrayRef> {
    let block = format!("{text},.123456789012345678");
    let spans = [Span::new(0, text.len())];
    let (array, misfits) =
        Cells::new(block.as_bytes(), &spans, None).convert(&data_type, &Notation::default()).unwrap();
    (misfits.is_empty() && array.is_valid(0)).then_some(array)
}

#[test]
fn numbers_read_as_the_standard_library_reads_them() {
    let mut rng = Rng::with_seed(7);
    for _ in 0..60_000 {
        let text = text_of(&mut rng, &["-", "+", "", "", ""], 1)
            + &text_of(&mut rng, &["0", "1", "5", "9", "37", "8642", ".", "/"], 7);
        let double =
            convert(&text, DataType::Float64).map(|array| array.as_primitive::<Float64Type>().value(0).to_bits());
        assert_eq!(double, text.parse().ok().map(f64::to_bits), "{text}");
        let float =
            convert(&text, DataType::Float32).map(|array| array.as_primitive::<Float32Type>().value(0).to_bits());
        assert_eq!(float, text.parse().ok().map(f32::to_bits), "{text}");
        if !text.contains('.') {
            let integer = convert(&text, DataType::Int64).map(|array| array.as_primitive::<Int64Type>().value(0));
            assert_eq!(integer, text.parse().ok(), "{text}");
        }
    }
}

#[test]
fn nothing_is_rounded_or_wrapped_to_fit() {
    for (text, want) in
        [("20.0", Some(20)), ("2.75", None), ("+4.0E+002", Some(400)), ("1e-1", None), ("0e99", Some(0)), ("e1", None)]
    {
        assert_eq!(parse_scaled(text.as_bytes(), 0), want, "{text}");
    }
    assert!(convert("128", DataType::Int8).is_none());
    assert!(convert("1e39", DataType::Float32).is_none());
    assert!(convert("1.005", DataType::Decimal128(6, 2)).is_none());
    assert!(convert("10000", DataType::Decimal128(6, 2)).is_none());
}

#[test]
fn timestamps_read_as_chrono_reads_them() {
    let mut rng = Rng::with_seed(3);
    let mut parser = TimeParser::new("+00:00".parse().unwrap(), None);
    let mut seconds = 0;
    for _ in 0..20_000 {
        seconds = if rng.u8(..8) == 0 { rng.i64(-2_000_000_000..9_000_000_000) } else { seconds + rng.i64(0..20) };
        let start = chrono::DateTime::from_timestamp(seconds, 0).unwrap().format("%Y-%m-%dT%H:%M:%S");
        let digits = text_of(&mut rng, &["0", "4", "9"], 9);
        let point = if digits.is_empty() { "" } else { "." };
        let text = format!("{start}{point}{digits}{}", ["Z", "+02:00", "-03:30"][rng.usize(..3)]);
        let want = chrono::DateTime::parse_from_rfc3339(&text).unwrap().timestamp_micros();
        assert_eq!(parser.parse(text.as_bytes()), Some(want), "{text}");
    }
    for text in
        ["2025-02-30 00:00:00", "2025-05-01 24:00:00", "2025-05-01 08:00:60", "2025-5-1 8:00:00:00", "05/01/2025"]
    {
        assert_eq!(parser.parse(text.as_bytes()), None, "{text}");
    }
    let berlin = DataType::Timestamp(TimeUnit::Microsecond, Some("Europe/Berlin".into()));
    let skipped = convert("2025-03-30 02:30:00", berlin).unwrap();
    assert_eq!(
        Some(skipped.as_primitive::<TimestampMicrosecondType>().value(0)),
        parser.parse(b"2025-03-30 01:30:00Z")
    );
}

#[test]
fn spaces_around_a_cell_are_padding_only_in_a_padded_layout() {
    let (rows, _) = decode_in_pieces(" a , b\n", 2, Level::new(), &mut Rng::with_seed(1));
    assert_eq!(rows, [[" a ", " b"]]);
    let padded = Layout { is_padded: true, ..Layout::of_all_cells(Syntax::CSV, 2, Width::Exact) };
    let (rows, bad) = decode_as(" a , \"b, c\" \n\" d \",  \n , \n", &padded, Level::new(), &mut Rng::with_seed(1));
    assert_eq!((rows, bad.len()), (vec![vec!["a".to_owned(), "b, c".into()], vec![" d ".into(), "".into()]], 0));
}

#[test]
fn a_spelling_shows_its_locale_or_is_ambiguous() {
    use {Locale::*, LocaleEvidence::*};
    let numbers = [
        ("1,234.5", Only(American)),
        ("12,34,567", Only(American)),
        ("1.034,25", Only(European)),
        ("0,125", Only(European)),
        ("1\u{a0}234,5", Only(European)),
        ("\u{2212}1'200", Either),
        ("1,234", Ambiguous),
        ("1.234", Ambiguous),
        ("1,23,4", Neither),
        ("1.2.3", Neither),
    ];
    for (text, want) in numbers {
        assert_eq!(LocaleEvidence::of_number(text.as_bytes()), want, "{text}");
    }
    let times = [
        ("14/03/2025", Only(European)),
        ("3-14-2025 1:05 PM", Only(American)),
        ("02.04.2025", Ambiguous),
        ("14.03.2025", Only(European)),
        ("Fri, 14 Mar 2025 10:00:00 GMT", Either),
        ("14/Mar/2025:10:00:00 +0100", Either),
        ("March 14, 2025", Either),
        ("1/2/2025", Ambiguous),
        ("1/2/25", Neither),
        ("14/03/2025 13:00 PM", Neither),
    ];
    for (text, want) in times {
        assert_eq!(LocaleEvidence::of_time(text.as_bytes()), want, "{text}");
    }
}

#[test]
fn broken_nested_json_costs_its_own_row() {
    use arrow_schema::Field;
    let item = DataType::Struct(vec![Field::new("n", DataType::Int32, true)].into());
    let list = DataType::new_list(item, true);
    let texts =
        [r#"[{"n":1},{}]"#, r#"[{"n":2},{"n":3"#, "null", r#"[{"N":4,"n":5,"x":[]}, 7]"#, r#"[{"n":"a"}] "#, "[]x"];
    let found = convert_json(texts.into_iter().map(Some), &list).unwrap();
    let lists = found.array.as_list::<i32>();
    let numbers = lists.values().as_struct().column(0).as_primitive::<arrow_array::types::Int32Type>();
    assert_eq!(numbers.iter().collect::<Vec<_>>(), [Some(1), None, Some(5), None, None]);
    assert_eq!((&lists.offsets()[..], found.misfits), (&[0, 2, 2, 2, 4, 5, 5][..], vec![1, 3, 4, 5]));
    assert_eq!(found.unknown_key.as_deref(), Some("x"));
}

#[test]
fn usual_dates_equal_the_general_reading() {
    for year in [0, 1, 1600, 1900, 1969, 1970, 2000, 2024, 2100, 9999] {
        for (month, day) in (0..14).flat_map(|month| (0..33).map(move |day| (month, day))) {
            let text = format!("{year:04}-{month:02}-{day:02}");
            let want = parse_date(text.as_bytes(), None).filter(|_| (month, day) != (2, 29));
            assert_eq!(crate::time::usual_date(text.as_bytes()), want, "{text}");
        }
    }
}

#[test]
fn nested_values_read_in_their_line_equal_those_read_apart() {
    use arrow_schema::{Field, Fields};
    let item = DataType::Struct(
        vec![Field::new("n", DataType::Int32, true), Field::new("s", DataType::Utf8View, true)].into(),
    );
    let fields: Fields =
        vec![Field::new("a", DataType::new_list(item.clone(), true), true), Field::new("b", item, true)].into();
    let items =
        [r#"{"n":1,"s":"x"}"#, r#"{ "s" : "\u00e9\"" , "N":2 }"#, "{}", "null", r#"{"o":[{}],"n":3,"\u006e":4}"#];
    let mut random = fastrand::Rng::with_seed(7);
    let mut whole = 0;
    for _ in 0..2000 {
        let mut text = String::new();
        for _ in 0..5 {
            let [one, other, third] = [(); 3].map(|()| items[random.usize(..items.len())]);
            let lines = [
                format!(r#"{{"a":[{one}, {other}],"b":{third}}}"#),
                format!(r#"{{"b":{one},"c":{other},"b":{one}}}"#),
                format!(r#"{{"a":null,"a":[{one}]}}"#),
            ];
            let mut line = lines[random.usize(..3)].clone();
            if random.u8(..4) == 0 {
                line.remove(random.usize(..line.len()));
            }
            text += &(line + "\n");
        }
        let as_text = fields.iter().map(|field| Field::new(field.name(), DataType::Utf8View, true)).collect();
        let found = scan_json(text.as_bytes(), &fields, None);
        let apart = scan_json(text.as_bytes(), &as_text, None);
        assert_eq!((&found.decoded.bad, &found.cells), (&apart.decoded.bad, &apart.cells), "{text}");
        for ((nested, spans), field) in found.nested.iter().zip(&apart.cells).zip(&fields) {
            let texts = spans.iter().map(|span| (span.end > 0).then(|| &text[span.start as usize..span.end as usize]));
            let want = convert_json(texts, field.data_type()).unwrap();
            assert_eq!(nested.as_ref().map(|it| &it.array), want.misfits.is_empty().then_some(&want.array), "{text}");
            whole += usize::from(nested.is_some());
        }
    }
    assert!(whole > 3000);
}
