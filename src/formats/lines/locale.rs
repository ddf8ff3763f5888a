//! Whether a column has decimal commas, and the day before the month.
//!
//! Nothing is decided until a value raises the question by not fitting. The table's files are then searched for a value
//! that proves a locale, and the answer holds for the whole column from then on.

use std::sync::OnceLock;

use datafusion::arrow::datatypes::DataType;
use parking_lot::Mutex;
use weir_decode::{ColumnLocale, Decoded, Fault, Locale, LocaleEvidence};

use super::cell_kinds::needs_value;
use crate::Result;
use crate::formats::Decoder;

/// What a decoder has learnt of one column's locale.
#[derive(Debug, Default)]
pub struct LearntLocale {
    locale: Mutex<Option<Locale>>,
    /// What the table's files show, once they have been searched.
    in_files: OnceLock<Option<Locale>>,
}

/// How many values prove each locale.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocaleVotes {
    pub american: u64,
    pub european: u64,
}

impl LocaleVotes {
    pub fn add(&mut self, evidence: LocaleEvidence) {
        match evidence.proof() {
            Some(Locale::American) => self.american += 1,
            Some(Locale::European) => self.european += 1,
            None => {}
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.american += other.american;
        self.european += other.european;
    }

    pub fn winner(self) -> Option<Locale> {
        if self.european > self.american {
            Some(Locale::European)
        } else if self.american > 0 {
            Some(Locale::American)
        } else {
            None
        }
    }
}

/// What a cell of a file with this `delimiter` says of how its numbers are written.
pub fn number_evidence(cell: &str, delimiter: u8) -> LocaleEvidence {
    if !cell.contains(['.', ',']) {
        return LocaleEvidence::Neither;
    }
    let evidence = LocaleEvidence::of_number(cell.trim().as_bytes());
    // Nobody who separates cells by commas marks thousands by points alone.
    if evidence == LocaleEvidence::Ambiguous && delimiter == b',' && !cell.contains(',') {
        return LocaleEvidence::Only(Locale::American);
    }
    evidence
}

impl Decoder {
    /// What `value` says of the locale of a column of `data_type`. It says nothing if an option has decided that.
    pub(in crate::formats) fn locale_evidence(&self, value: &[u8], data_type: &DataType) -> LocaleEvidence {
        let notation = &self.format.notation;
        let value = value.trim_ascii();
        let has_punctuation = value.iter().any(|byte| b".,/-".contains(byte));
        if !has_punctuation || !self.format.lines().codec.detects_locale(notation.dialect) {
            return LocaleEvidence::Neither;
        }
        match data_type {
            DataType::Date32 if notation.date_format.is_none() => LocaleEvidence::of_time(value),
            DataType::Timestamp(..) if notation.timestamp_format.is_none() => LocaleEvidence::of_time(value),
            _ if data_type.is_numeric() && notation.decimal.is_none() => LocaleEvidence::of_number(value),
            _ => LocaleEvidence::Neither,
        }
    }

    /// Calls `decode` with the locales `of_input`, and again for as long as a misfit leads to a column's locale.
    pub(in crate::formats) fn decode_by_locale(
        &self,
        of_input: &[ColumnLocale],
        delimiter: u8,
        mut decode: impl FnMut(&[ColumnLocale]) -> Result<Decoded>,
    ) -> Result<Decoded> {
        let mut locales = self.with_learnt(of_input);
        loop {
            let decoded = decode(&locales)?;
            if decoded.bad.is_empty() {
                return Ok(decoded);
            }
            for bad in &decoded.bad {
                if let Fault::Misfit { column, value } = &bad.fault
                    && matches!(locales[*column], ColumnLocale::Presumed | ColumnLocale::Undecided)
                {
                    self.learn_from_misfit(*column, value, locales[*column], delimiter);
                }
            }
            let learnt = self.with_learnt(&locales);
            if learnt == locales {
                return Ok(decoded);
            }
            locales = learnt;
        }
    }

    /// Whether points in a wanted `column` have been read as decimal points. They stay so, since rows have been emitted.
    fn presumes_point(&self, column: usize, current: ColumnLocale) -> bool {
        current == ColumnLocale::Presumed && self.wanted[column].data_type().is_numeric()
    }

    /// The `locales` of the wanted columns, with those that have been learnt in place of the open ones.
    fn with_learnt(&self, locales: &[ColumnLocale]) -> Vec<ColumnLocale> {
        let mut locales = locales.to_vec();
        for (column, current) in locales.iter_mut().enumerate() {
            let Some(learnt) = *self.learnt_locales[column].locale.lock() else { continue };
            let is_open = matches!(current, ColumnLocale::Presumed | ColumnLocale::Undecided);
            let contradicts_rows = learnt == Locale::European && self.presumes_point(column, *current);
            if is_open && !contradicts_rows {
                *current = ColumnLocale::Known(learnt);
            }
        }
        locales
    }

    /// Decides the locale of a wanted `column`, if that is why `value` does not fit, and if anything shows it.
    fn learn_from_misfit(&self, column: usize, value: &[u8], current: ColumnLocale, delimiter: u8) {
        let data_type = self.wanted[column].data_type();
        let evidence = self.locale_evidence(value, data_type);
        let presumes_point = self.presumes_point(column, current);
        let raises_question = evidence == LocaleEvidence::Ambiguous || (evidence.proof().is_some() && !presumes_point);
        if !raises_question {
            return;
        }
        let learnt = &self.learnt_locales[column];
        let in_files = *learnt.in_files.get_or_init(|| self.search_locale(self.columns[column]));
        let is_dotted = value.iter().find(|byte| byte.is_ascii_punctuation()) == Some(&b'.');
        let by_default = if presumes_point && data_type.is_integer() {
            Some(Locale::American)
        } else if data_type.is_temporal() && is_dotted && delimiter == b';' {
            // Where spreadsheets have semicolons between cells and points in dates, the day is first.
            Some(Locale::European)
        } else {
            None
        };
        let mut locale = learnt.locale.lock();
        *locale = locale.or(in_files).or(evidence.proof()).or(by_default);
    }

    /// The locale that the first proof in a stored `column` of the table's files shows. If that column has none, the
    /// locale on which the other columns of numbers, or of dates, agree.
    fn search_locale(&self, column: usize) -> Option<Locale> {
        let type_of = |column: usize| self.stored[column].data_type();
        let is_similar =
            |&other: &usize| needs_value(type_of(other)) && type_of(other).is_numeric() == type_of(column).is_numeric();
        let similar: Vec<usize> = (0..self.stored.len()).filter(is_similar).collect();
        let mut proofs: Vec<Option<Locale>> = vec![None; self.stored.len()];
        for name in self.texts.as_ref()?.names() {
            let mut visit = |index: usize, values: &mut dyn Iterator<Item = Vec<u8>>| {
                if proofs[index].is_none() {
                    let mut evidence = values.map(|value| self.locale_evidence(&value, type_of(index)));
                    proofs[index] = evidence.find_map(LocaleEvidence::proof);
                }
                proofs[column].is_none()
            };
            self.format.lines().codec.visit_values(self, self.reopen(&name)?, &similar, &mut visit);
            if proofs[column].is_some() {
                return proofs[column];
            }
        }
        unanimous(proofs.into_iter().flatten())
    }
}

/// The one locale that all of `locales` are, if there are any.
pub fn unanimous(mut locales: impl Iterator<Item = Locale>) -> Option<Locale> {
    let first = locales.next()?;
    locales.all(|other| other == first).then_some(first)
}
