//! What a cell looks like to a person: a value, a name, a unit, or the label of a total.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType;
use weir_decode::{LocaleEvidence, Notation, is_null_number, is_time};

const UNITS: &str = "mg g kg t lb lbs oz mm cm m km mi ft in ml l ns us ms s sec min h hr hrs days years pcs units \
    count eur usd gbp chf jpy c f k v a w kw kwh wh mwh hz pa hpa kpa bar psi ppm mph rpm db b kb mb gb deg rad lux";

const TOTALS: &str = "all,total,totals,grand total,subtotal,sum,average,mean,summe,gesamt,gesamtsumme,gesamtergebnis,\
    insgesamt,mittelwert,totale,totaal,somme,suma,summa,razem,итого,всего,合计,总计,合計,總計,합계";

/// Whether the cells of a column of `data_type` must be numbers or dates.
pub fn needs_value(data_type: &DataType) -> bool {
    data_type.is_numeric() || data_type.is_temporal()
}

pub fn is_null(cell: &str, notation: &Notation) -> bool {
    notation.null.as_deref() == Some(cell) || is_null_number(cell.as_bytes())
}

/// Whether a cell is a number in either locale.
pub fn is_number(cell: &str) -> bool {
    LocaleEvidence::of_number(cell.as_bytes()) != LocaleEvidence::Neither
}

/// Whether a cell is a number or a date, in any spelling.
pub fn is_value(cell: &str, notation: &Notation) -> bool {
    let mut formats = [&notation.date_format, &notation.timestamp_format].into_iter().flatten();
    is_number(cell)
        || LocaleEvidence::of_time(cell.as_bytes()) != LocaleEvidence::Neither
        || formats.any(|format| is_time(cell.as_bytes(), Some(format)))
}

/// Whether a cell is no number, date or NULL.
pub fn is_word(cell: &str, notation: &Notation) -> bool {
    cell.chars().any(char::is_alphabetic) && !is_null(cell, notation) && !is_value(cell, notation)
}

/// Whether a cell is a unit of measure, such as `kg`, `km/h` or `[°C]`.
pub fn is_unit(cell: &str) -> bool {
    let bare = cell.trim_matches(['[', ']', '(', ')']);
    let is_listed = |part: &str| UNITS.split_whitespace().any(|unit| unit.eq_ignore_ascii_case(part));
    let has_symbol = bare.contains(['°', '%', '€', '$', '£', 'µ', '²', '³']) || cell.starts_with('[');
    (1..=16).contains(&cell.len())
        && !cell.contains(|letter: char| letter.is_ascii_digit())
        && (has_symbol || bare.split('/').all(is_listed))
}

/// Whether a row is one of units, by its cells and whether a number or date belongs in each.
///
/// A lone `M` above numbers may as well be a size, and an `A` beside it a grade. So text columns must say nothing,
/// and a single unit must be one that is nothing else.
pub fn are_units<'a>(cells: impl Iterator<Item = (&'a str, bool)>, notation: &Notation) -> bool {
    let cells: Vec<_> = cells.collect();
    let is_blank = |cell: &str| is_null(cell, notation) || cell == "-";
    let is_unmistakable = |cell: &str| is_unit(cell) && !cell.chars().all(|letter| letter.is_ascii_alphabetic());
    let fits = |&(cell, is_typed): &(&str, bool)| {
        if is_typed {
            !is_value(cell, notation)
        } else {
            is_blank(cell) || is_about_units(cell) || is_unmistakable(cell)
        }
    };
    let units: Vec<&str> = cells.iter().filter(|(cell, is_typed)| *is_typed && is_unit(cell)).map(|it| it.0).collect();
    let is_convincing = match units[..] {
        [] => false,
        [unit] => is_unmistakable(unit) || (cells.len() > 1 && unit.len() > 1),
        _ => true,
    };
    is_convincing && cells.iter().all(fits)
}

fn is_about_units(cell: &str) -> bool {
    cell.starts_with('(') || ["unit", "units", "text"].contains(&&*cell.to_lowercase())
}

/// Whether a cell only says that there is no value.
pub fn is_placeholder(cell: &str) -> bool {
    !cell.contains(char::is_alphanumeric)
        || ["unknown", "none", "missing", "tbd"].iter().any(|it| it.eq_ignore_ascii_case(cell))
}

/// If a cell starts with a word such as `Total`, whether it is a plain label, with no more words after that.
pub fn totals_label(cell: &str) -> Option<bool> {
    let cell = cell.trim().to_lowercase();
    let mut is_plain = None;
    for rest in TOTALS.split(',').filter_map(|label| cell.strip_prefix(label)) {
        if rest.is_empty() || rest.starts_with([' ', ':']) {
            let has_more_words = rest.trim_start().starts_with(char::is_alphabetic);
            is_plain = is_plain.max(Some(!has_more_words));
        }
    }
    is_plain
}

/// A column name for each cell of a header. One that is empty or repeated gets its index appended.
pub fn usable_names(cells: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut taken: HashSet<_> = cells.iter().map(|cell| cell.to_lowercase()).collect();
    let mut names = Vec::with_capacity(cells.len());
    for (index, cell) in cells.iter().enumerate() {
        if !cell.is_empty() && seen.insert(cell.to_lowercase()) {
            names.push(cell.clone());
            continue;
        }
        let stem = if cell.is_empty() { "_c" } else { cell };
        let mut name = format!("{stem}{index}");
        while !taken.insert(name.to_lowercase()) {
            name.push('_');
        }
        names.push(name);
    }
    names
}
