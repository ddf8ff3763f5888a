//! Day or month first, and point or comma: settled by a column as a whole, once a value raises the question.

use datafusion::arrow::datatypes::DataType;
use parking_lot::Mutex;
use weir_decode::{ColumnLocale, Decoded, Fault, Locale, LocaleEvidence};

use super::cell_kinds::needs_value;
use crate::Result;
use crate::formats::Decoder;

/// What has been learnt of one column.
#[derive(Debug, Default)]
pub struct Settled {
    locale: Mutex<Option<Locale>>,
    /// What the table's files show, once they have been looked through.
    surveyed: std::sync::OnceLock<Option<Locale>>,
}

/// How many values prove each convention.
#[derive(Clone, Copy, Debug, Default)]
pub struct Votes([u64; 2]);

impl Votes {
    pub fn add(&mut self, evidence: LocaleEvidence) {
        evidence.proof().into_iter().for_each(|locale| self.0[locale as usize] += 1);
    }

    pub fn merge(&mut self, other: Self) {
        self.0 = [0, 1].map(|it| self.0[it] + other.0[it]);
    }

    pub fn of(self, locale: Locale) -> u64 {
        self.0[locale as usize]
    }

    /// Takes the votes for `locale` out, and gives how many they were.
    pub fn strike(&mut self, locale: Locale) -> u64 {
        std::mem::take(&mut self.0[locale as usize])
    }

    pub fn winner(self) -> Option<Locale> {
        (self.0 != [0; 2]).then_some(if self.0[1] > self.0[0] { Locale::European } else { Locale::American })
    }
}

impl FromIterator<LocaleEvidence> for Votes {
    fn from_iter<I: IntoIterator<Item = LocaleEvidence>>(evidences: I) -> Self {
        let mut votes = Self::default();
        evidences.into_iter().for_each(|evidence| votes.add(evidence));
        votes
    }
}

/// What a cell of a file with this `delimiter` says of how its numbers are written.
pub fn number_evidence(cell: &str, delimiter: u8) -> LocaleEvidence {
    match cell.contains(['.', ',']).then(|| LocaleEvidence::of_number(cell.trim().as_bytes())) {
        // Nobody who separates cells by commas marks thousands by points alone.
        Some(LocaleEvidence::Ambiguous) if delimiter == b',' && !cell.contains(',') => {
            LocaleEvidence::Only(Locale::American)
        }
        evidence => evidence.unwrap_or(LocaleEvidence::Neither),
    }
}

impl Decoder {
    /// What `value` says of a column of `data_type`, unless an option has settled that.
    pub(in crate::formats) fn locale_evidence(&self, value: &[u8], data_type: &DataType) -> LocaleEvidence {
        let (notation, value) = (&self.format.notation, value.trim_ascii());
        match data_type {
            _ if !self.format.lines().codec.detects_locale(notation.dialect) => LocaleEvidence::Neither,
            _ if !value.iter().any(|byte| b".,/-".contains(byte)) => LocaleEvidence::Neither,
            DataType::Date32 if notation.date_format.is_none() => LocaleEvidence::of_time(value),
            DataType::Timestamp(..) if notation.timestamp_format.is_none() => LocaleEvidence::of_time(value),
            _ if data_type.is_numeric() && notation.decimal.is_none() => LocaleEvidence::of_number(value),
            _ => LocaleEvidence::Neither,
        }
    }

    /// Decodes with the `column_locales` of an input, and again for as long as a value that did not fit settles one.
    pub(in crate::formats) fn decode_by_locale(
        &self,
        column_locales: &[ColumnLocale],
        delimiter: u8,
        mut decode: impl FnMut(&[ColumnLocale]) -> Result<Decoded>,
    ) -> Result<Decoded> {
        let mut column_locales = self.with_settled(column_locales);
        loop {
            let decoded = decode(&column_locales)?;
            for bad in &decoded.bad {
                if let Fault::Misfit { column, value } = &bad.fault
                    && !matches!(column_locales[*column], ColumnLocale::Known(_) | ColumnLocale::Plain)
                {
                    self.settle(*column, value, column_locales[*column], delimiter);
                }
            }
            let settled = if decoded.bad.is_empty() { return Ok(decoded) } else { self.with_settled(&column_locales) };
            if std::mem::replace(&mut column_locales, settled) == column_locales {
                return Ok(decoded);
            }
        }
    }

    /// A point that has been taken for a decimal point stays one, since rows have been given by it.
    fn presumes_point(&self, column: usize, column_locale: ColumnLocale) -> bool {
        column_locale == ColumnLocale::Presumed && self.wanted[column].data_type().is_numeric()
    }

    fn with_settled(&self, column_locales: &[ColumnLocale]) -> Vec<ColumnLocale> {
        let column_locale = |(column, &column_locale): (usize, &ColumnLocale)| match (
            column_locale,
            *self.settled[column].locale.lock(),
        ) {
            (_, Some(Locale::European)) if self.presumes_point(column, column_locale) => column_locale,
            (ColumnLocale::Presumed | ColumnLocale::Undecided, Some(locale)) => ColumnLocale::Known(locale),
            _ => column_locale,
        };
        column_locales.iter().enumerate().map(column_locale).collect()
    }

    fn settle(&self, column: usize, value: &[u8], column_locale: ColumnLocale, delimiter: u8) {
        let data_type = self.wanted[column].data_type();
        let evidence = self.locale_evidence(value, data_type);
        let (settled, presumes_point) = (&self.settled[column], self.presumes_point(column, column_locale));
        if evidence == LocaleEvidence::Ambiguous || (evidence.proof().is_some() && !presumes_point) {
            let surveyed = *settled.surveyed.get_or_init(|| self.survey_locale(self.columns[column]));
            let is_dotted = value.iter().find(|byte| byte.is_ascii_punctuation()) == Some(&b'.');
            let by_default = if presumes_point && data_type.is_integer() {
                Some(Locale::American)
            } else if data_type.is_temporal() && is_dotted && delimiter == b';' {
                // Where spreadsheets have semicolons between cells and points in dates, the day is first.
                Some(Locale::European)
            } else {
                None
            };
            let mut locale = settled.locale.lock();
            *locale = locale.or(surveyed).or(evidence.proof()).or(by_default);
        }
    }

    /// The first proof in a stored `column` of the table's files, or failing that in the columns of its kind.
    fn survey_locale(&self, column: usize) -> Option<Locale> {
        let type_of = |column: usize| self.stored[column].data_type();
        let is_kin =
            |&other: &usize| needs_value(type_of(other)) && type_of(other).is_numeric() == type_of(column).is_numeric();
        let kin: Vec<usize> = (0..self.stored.len()).filter(is_kin).collect();
        let mut proofs = vec![None; self.stored.len()];
        for name in self.texts.as_ref()?.names() {
            let mut note = |place: usize, values: &mut dyn Iterator<Item = Vec<u8>>| {
                let mut evidences = values.map(|value| self.locale_evidence(&value, type_of(place)));
                proofs[place] = proofs[place].or_else(|| evidences.find_map(LocaleEvidence::proof));
                proofs[column].is_none()
            };
            self.format.lines().codec.visit_values(self, self.reopen(&name)?, &kin, &mut note);
            if proofs[column].is_some() {
                return proofs[column];
            }
        }
        let mut others = proofs.into_iter().flatten();
        others.next().filter(|&first| others.all(|other| other == first))
    }
}
