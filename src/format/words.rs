//! What a cell looks like to a person: a value, a name, a unit, or the label of a total.

use std::collections::HashSet;

use weir_decode::{Leaning, Notation, is_null_number, is_time};

const UNITS: &str = "mg g kg t lb lbs oz mm cm m km mi ft in ml l ns us ms s sec min h hr hrs days years pcs units \
    count eur usd gbp chf jpy c f k v a w kw kwh wh mwh hz pa hpa kpa bar psi ppm mph rpm db b kb mb gb deg rad lux";

const TOTALS: &str = "total,totals,grand total,subtotal,sum,average,mean,summe,gesamt,gesamtsumme,gesamtergebnis,\
    insgesamt,mittelwert,totale,totaal,somme,suma,summa,razem,итого,всего,合计,总计,合計,總計,합계";

pub fn is_null(cell: &str, notation: &Notation) -> bool {
    notation.null.as_deref() == Some(cell) || is_null_number(cell.as_bytes())
}

pub fn is_number(cell: &str) -> bool {
    Leaning::of_number(cell.as_bytes()) != Leaning::Neither
}

/// Whether a cell is a number or a date, in any spelling.
pub fn is_value(cell: &str, notation: &Notation) -> bool {
    let mut formats = [&notation.date_format, &notation.timestamp_format].into_iter().flatten();
    is_number(cell)
        || Leaning::of_time(cell.as_bytes()) != Leaning::Neither
        || formats.any(|format| is_time(cell.as_bytes(), Some(format)))
}

/// Whether a cell is no number, date or NULL.
pub fn is_word(cell: &str, notation: &Notation) -> bool {
    cell.chars().any(char::is_alphabetic) && !is_null(cell, notation) && !is_value(cell, notation)
}

pub fn is_unit(cell: &str) -> bool {
    let is_bracketed = matches!(cell.as_bytes(), [b'[', .., b']'] | [b'(', .., b')']);
    let has_symbol = cell.contains(['°', '%', '€', '$', '£', 'µ', '/', '²', '³']) && !cell.starts_with('#');
    let is_plain =
        cell.len() <= 16 && !cell.contains(|letter: char| letter.is_ascii_digit()) && !is_null_number(cell.as_bytes());
    is_plain && (is_bracketed || has_symbol || UNITS.split_whitespace().any(|unit| unit.eq_ignore_ascii_case(cell)))
}

/// Whether the cells that a row has where numbers and dates belong are their units.
pub fn are_units<'a>(cells: impl Iterator<Item = &'a str>, notation: &Notation) -> bool {
    let cells: Vec<_> = cells.filter(|cell| !is_null(cell, notation)).collect();
    !cells.iter().any(|cell| is_value(cell, notation)) && cells.iter().any(|cell| is_unit(cell))
}

pub fn is_totals_label(cell: &str) -> bool {
    let cell = cell.trim().to_lowercase();
    TOTALS
        .split(',')
        .any(|label| cell.strip_prefix(label).is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', ':'])))
}

/// A name for each cell of a header. One that is empty or repeated gets its place.
pub fn usable_names(cells: &[String]) -> Vec<String> {
    let mut taken = HashSet::new();
    let name = |(place, cell): (usize, &String)| match cell.is_empty() {
        true => format!("_c{place}"),
        false if taken.insert(cell.to_lowercase()) => cell.clone(),
        false => format!("{cell}{place}"),
    };
    cells.iter().enumerate().map(name).collect()
}
