//! The parsers that weir has of its own, on any bytes. Each panics if what must always hold does not.

use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Fields};

use crate::Script;
use crate::catalog::{Table, TableOptions};
use crate::formats::{Decoder, Inference, InputTexts, Part};
use crate::sql::Statement;
use crate::types::{UTC, timestamp};

#[derive(Debug)]
struct Text(Vec<u8>);

impl InputTexts for Text {
    fn names(&self) -> Vec<Arc<str>> {
        vec!["".into()]
    }

    fn open(&self, _: &str) -> std::io::Result<Box<dyn Read>> {
        Ok(Box::new(Cursor::new(self.0.clone())))
    }
}

/// Reads `bytes` in a `format`, with declared columns and with inferred ones. The first byte says where to cut them.
pub fn decode(format: &str, bytes: &[u8]) {
    let Some((&cut, bytes)) = bytes.split_first() else { return };
    let written = [("location".to_owned(), "-".to_owned()), ("format".to_owned(), format.to_owned())];
    let options = TableOptions::parse(&written, false, &Default::default()).expect("the options are valid");
    let zone = UTC.into();
    let mut text = Vec::new();
    let _ = options.format.coding().open(Cursor::new(bytes.to_vec()), "").and_then(|mut it| it.read_to_end(&mut text));
    text.push(b'\n');

    let types = [
        [DataType::Utf8View, DataType::Int32, DataType::Float64],
        [DataType::Date32, timestamp(&zone), DataType::Decimal128(9, 2)],
        [DataType::Boolean, DataType::new_list(DataType::Int64, true), DataType::Utf8View],
    ];
    let declared = ["a", "b", "c"]
        .into_iter()
        .zip(types[usize::from(cut) % 3].clone())
        .map(|(name, it)| Field::new(name, it, true));
    let mut tables = vec![(options.format.clone(), declared.collect::<Vec<_>>())];
    let mut inference = Inference::new(options.format);
    if inference.read("", &text[..], usize::MAX).is_ok() {
        let inferred = inference.finish(&zone, cut % 2 == 0);
        let lower = inferred.fields.iter().map(|field| field.clone().with_name(field.name().to_lowercase()));
        tables.extend((!inferred.fields.is_empty()).then(|| (inferred.format.clone(), lower.collect())));
    }
    for (format, fields) in tables {
        let (columns, fields): (Vec<_>, Fields) = ((0..fields.len()).collect(), fields.into());
        let decoder = Decoder::new(&format, &fields, &columns, cut > 127, Some(Arc::new(Text(text.clone()))));
        let mut start = 0;
        let mut layout = None;
        for (end, is_last) in [(usize::from(cut).min(text.len()), false), (text.len(), true)] {
            let Ok(block) = decoder.decode(&text[start..end], layout.as_ref(), Part { is_last, ..Part::start("") })
            else {
                break;
            };
            for column in &block.decoded.columns {
                column.to_data().validate_full().expect("a column is valid");
                assert_eq!(column.len(), block.decoded.rows.len());
            }
            for bad in &block.decoded.bad {
                assert!(bad.span.end as usize <= block.decoded.consumed, "a bad record is among those used");
                decoder.explain(&bad.fault, &mut String::new());
            }
            start += block.decoded.consumed;
            layout = block.layout;
            assert!(!is_last || start == text.len(), "all of the input is accounted for");
        }
    }
}

/// Parses `sql`, and checks the options and the types of each `CREATE` in it.
pub fn parse(sql: &str) {
    let statements = Script::from(sql).parse(&HashMap::new()).inspect_err(|error| drop(error.to_string()));
    for (statement, origin) in statements.unwrap_or_default() {
        let Statement::Create(create) = statement else { continue };
        let options = TableOptions::parse(&create.options, true, &Default::default()).map(drop);
        let checked = options.and(Table::declared_columns(&create, &UTC.into()));
        drop((origin.text(), checked.map_err(|error| origin.locate(error).to_string())));
    }
}
