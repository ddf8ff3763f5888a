//! Day or month first, and point or comma: settled by a column as a whole, once a value raises the question.

use datafusion::arrow::datatypes::DataType;
use parking_lot::Mutex;
use weir_decode::{Convention, Decoded, Fault, Habit, Leaning};

use super::cell_kinds::needs_value;
use crate::Result;
use crate::formats::Decoder;

/// What has been learnt of one column.
#[derive(Debug, Default)]
pub struct Settled {
    convention: Mutex<Option<Convention>>,
    /// What the table's files show, once they have been looked through.
    surveyed: std::sync::OnceLock<Option<Convention>>,
}

/// How many values prove each convention.
#[derive(Clone, Copy, Debug, Default)]
pub struct Votes([u64; 2]);

impl Votes {
    pub fn add(&mut self, leaning: Leaning) {
        leaning.proof().into_iter().for_each(|convention| self.0[convention as usize] += 1);
    }

    pub fn merge(&mut self, other: Self) {
        self.0 = [0, 1].map(|it| self.0[it] + other.0[it]);
    }

    pub fn of(self, convention: Convention) -> u64 {
        self.0[convention as usize]
    }

    /// Takes the votes for `convention` out, and gives how many they were.
    pub fn strike(&mut self, convention: Convention) -> u64 {
        std::mem::take(&mut self.0[convention as usize])
    }

    pub fn winner(self) -> Option<Convention> {
        (self.0 != [0; 2]).then_some(if self.0[1] > self.0[0] { Convention::European } else { Convention::American })
    }
}

impl FromIterator<Leaning> for Votes {
    fn from_iter<I: IntoIterator<Item = Leaning>>(leanings: I) -> Self {
        let mut votes = Self::default();
        leanings.into_iter().for_each(|leaning| votes.add(leaning));
        votes
    }
}

/// What a cell of a file with this `delimiter` says of how its numbers are written.
pub fn number_leaning(cell: &str, delimiter: u8) -> Leaning {
    match cell.contains(['.', ',']).then(|| Leaning::of_number(cell.trim().as_bytes())) {
        // Nobody who separates cells by commas marks thousands by points alone.
        Some(Leaning::Ambiguous) if delimiter == b',' && !cell.contains(',') => Leaning::Only(Convention::American),
        leaning => leaning.unwrap_or(Leaning::Neither),
    }
}

impl Decoder {
    /// What `value` says of a column of `data_type`, unless an option has settled that.
    pub(in crate::formats) fn leaning(&self, value: &[u8], data_type: &DataType) -> Leaning {
        let (notation, value) = (&self.format.notation, value.trim_ascii());
        match data_type {
            _ if !self.format.lines().codec.detects_locale(notation.dialect) => Leaning::Neither,
            _ if !value.iter().any(|byte| b".,/-".contains(byte)) => Leaning::Neither,
            DataType::Date32 if notation.date_format.is_none() => Leaning::of_time(value),
            DataType::Timestamp(..) if notation.timestamp_format.is_none() => Leaning::of_time(value),
            _ if data_type.is_numeric() && notation.decimal.is_none() => Leaning::of_number(value),
            _ => Leaning::Neither,
        }
    }

    /// Decodes with the `habits` of an input, and again for as long as a value that did not fit settles one.
    pub(in crate::formats) fn by_convention(
        &self,
        habits: &[Habit],
        delimiter: u8,
        mut decode: impl FnMut(&[Habit]) -> Result<Decoded>,
    ) -> Result<Decoded> {
        let mut habits = self.with_settled(habits);
        loop {
            let decoded = decode(&habits)?;
            for bad in &decoded.bad {
                if let Fault::Misfit { column, value } = &bad.fault
                    && !matches!(habits[*column], Habit::Known(_) | Habit::Plain)
                {
                    self.settle(*column, value, habits[*column], delimiter);
                }
            }
            let settled = if decoded.bad.is_empty() { return Ok(decoded) } else { self.with_settled(&habits) };
            if std::mem::replace(&mut habits, settled) == habits {
                return Ok(decoded);
            }
        }
    }

    /// A point that has been taken for a decimal point stays one, since rows have been given by it.
    fn presumes_point(&self, column: usize, habit: Habit) -> bool {
        habit == Habit::Presumed && self.wanted[column].data_type().is_numeric()
    }

    fn with_settled(&self, habits: &[Habit]) -> Vec<Habit> {
        let habit = |(column, &habit): (usize, &Habit)| match (habit, *self.settled[column].convention.lock()) {
            (_, Some(Convention::European)) if self.presumes_point(column, habit) => habit,
            (Habit::Presumed | Habit::Open, Some(convention)) => Habit::Known(convention),
            _ => habit,
        };
        habits.iter().enumerate().map(habit).collect()
    }

    fn settle(&self, column: usize, value: &[u8], habit: Habit, delimiter: u8) {
        let data_type = self.wanted[column].data_type();
        let leaning = self.leaning(value, data_type);
        let (settled, presumes_point) = (&self.settled[column], self.presumes_point(column, habit));
        if leaning == Leaning::Ambiguous || (leaning.proof().is_some() && !presumes_point) {
            let surveyed = *settled.surveyed.get_or_init(|| self.survey_convention(self.columns[column]));
            let is_dotted = value.iter().find(|byte| byte.is_ascii_punctuation()) == Some(&b'.');
            let by_default = if presumes_point && data_type.is_integer() {
                Some(Convention::American)
            } else if data_type.is_temporal() && is_dotted && delimiter == b';' {
                // Where spreadsheets have semicolons between cells and points in dates, the day is first.
                Some(Convention::European)
            } else {
                None
            };
            let mut convention = settled.convention.lock();
            *convention = convention.or(surveyed).or(leaning.proof()).or(by_default);
        }
    }

    /// The first proof in a stored `column` of the table's files, or failing that in the columns of its kind.
    fn survey_convention(&self, column: usize) -> Option<Convention> {
        let type_of = |column: usize| self.stored[column].data_type();
        let is_kin =
            |&other: &usize| needs_value(type_of(other)) && type_of(other).is_numeric() == type_of(column).is_numeric();
        let kin: Vec<usize> = (0..self.stored.len()).filter(is_kin).collect();
        let mut proofs = vec![None; self.stored.len()];
        for name in self.texts.as_ref()?.names() {
            let mut note = |place: usize, values: &mut dyn Iterator<Item = Vec<u8>>| {
                let mut leanings = values.map(|value| self.leaning(&value, type_of(place)));
                proofs[place] = proofs[place].or_else(|| leanings.find_map(Leaning::proof));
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
