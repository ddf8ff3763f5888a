//! A join of two inputs that both change. Each side keeps its rows for as long as the other may match them.

use arrow::array::RecordBatch;
use hashbrown::HashMap;

use super::join_shape::{JoinSpec, PAIR_BLOCK, UnmatchedRows};
use super::keyed::{Bytes, Keyed, OVERHEAD, remove_each};
use super::{Changes, Context, Operator, StateReader, StateWriter, TimeColumn};
use weir_core::Result;
use weir_core::batch::{batch_of, keep_rows, take_rows, times};
use weir_core::row_codec::{Encoded, RowCodec};

struct Entry {
    row: Bytes,
    expires: i64,
    matches: u32,
}

struct Stored {
    keys: RowCodec,
    rows: RowCodec,
    entries: Keyed<Vec<Entry>>,
}

pub struct Join {
    shape: JoinSpec,
    /// Whether a row with no match waits until it expires, so that nothing is ever taken back.
    waits: bool,
    /// Whether its result may change. If not, a row that is deleted from a table only stops matching.
    retracts: bool,
    stored: [Stored; 2],
}

impl Join {
    pub fn new(shape: JoinSpec, waits: bool, retracts: bool) -> Result<Self> {
        let stored = |side: usize| {
            let rows = RowCodec::of(&shape.sides[side].input, 0..shape.sides[side].width)?;
            Ok::<_, weir_core::Error>(Stored { keys: shape.key_codec(side)?, rows, entries: Keyed::default() })
        };
        Ok(Self { stored: [stored(0)?, stored(1)?], shape, waits, retracts })
    }

    fn report_alone(
        &self,
        side: usize,
        rows: &RecordBatch,
        matched: bool,
        is_insert: bool,
        out: &mut Changes,
    ) -> Result<()> {
        if matched || !self.waits {
            out.push(is_insert, self.shape.alone(side, rows, matched)?);
        }
        Ok(())
    }

    /// Matches rows that come or go against the other side, and gives how many matches each has.
    fn probe(
        &mut self,
        side: usize,
        batch: &RecordBatch,
        keys: &Encoded,
        is_insert: bool,
        out: &mut Changes,
        context: &mut Context,
    ) -> Result<Vec<u32>> {
        let (own, nulls) = (self.shape.own_columns(side, batch)?, self.shape.null_keys(side, batch));
        let (mut counts, mut next) = (vec![0; batch.num_rows()], 0);
        while next < batch.num_rows() {
            let (other, mut places, mut candidates) = (&self.stored[1 - side], Vec::new(), Vec::new());
            while next < batch.num_rows() && places.len() < PAIR_BLOCK {
                let entries = other
                    .entries
                    .get(keys.row(next))
                    .filter(|_| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(next)));
                for (place, entry) in entries.into_iter().flatten().enumerate() {
                    places.push((next as u32, place));
                    candidates.push(entry.row.as_ref());
                }
                next += 1;
            }
            let theirs = other.rows.decode(candidates)?;
            let pairs = self.shape.pairs(
                side,
                &take_rows(&own, places.iter().map(|(row, _)| *row).collect::<Vec<_>>())?,
                &theirs,
            )?;
            let (matched, kept, failures) = self.shape.condition.select(&pairs)?;
            context.failed.extend(
                failures.into_iter().filter(|_| is_insert).map(|failure| (pairs.slice(failure.row, 1), failure.cause)),
            );
            if self.shape.gives_pairs() {
                out.push(is_insert, batch_of(&self.shape.output, matched.columns().to_vec(), kept.len())?);
            }
            kept.iter().for_each(|&pair| counts[places[pair as usize].0 as usize] += 1);
            if self.shape.sides[1 - side].alone != UnmatchedRows::Nothing {
                let crosses_zero = |pair: &u32| {
                    let (row, place) = places[*pair as usize];
                    self.stored[1 - side].entries.get_mut(keys.row(row as usize)).is_some_and(|entries| {
                        entries[place].matches =
                            entries[place].matches.saturating_add_signed(if is_insert { 1 } else { -1 });
                        entries[place].matches == u32::from(is_insert)
                    })
                };
                let flipped = take_rows(&theirs, kept.into_iter().filter(crosses_zero).collect::<Vec<_>>())?;
                self.report_alone(1 - side, &flipped, !is_insert, false, out)?;
                self.report_alone(1 - side, &flipped, is_insert, true, out)?;
            }
        }
        for matched in [true, false].into_iter().filter(|_| self.shape.sides[side].alone != UnmatchedRows::Nothing) {
            self.report_alone(
                side,
                &keep_rows(&own, counts.iter().map(|&count| (count > 0) == matched))?,
                matched,
                is_insert,
                out,
            )?;
        }
        Ok(counts)
    }

    fn apply(
        &mut self,
        side: usize,
        batch: &RecordBatch,
        is_insert: bool,
        out: &mut Changes,
        context: &mut Context,
    ) -> Result<()> {
        let (keys, rows) = (self.stored[side].keys.encode(batch)?, self.stored[side].rows.encode(batch)?);
        let counts = self.probe(side, batch, &keys, is_insert, out, context)?;
        let entries = &mut self.stored[side].entries;
        if is_insert {
            let expiries = self.shape.sides[side].expiry.as_ref().map(|expiry| times(batch, expiry.column));
            // A row with a NULL key can never match. It is kept only if it is yet to be given as unmatched.
            let is_given_later =
                self.waits && !matches!(self.shape.sides[side].alone, UnmatchedRows::Nothing | UnmatchedRows::Semi);
            let unmatchable = if is_given_later { None } else { self.shape.null_keys(side, batch) };
            for (row, matches) in counts.into_iter().enumerate() {
                if unmatchable.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    continue;
                }
                // A row whose time is NULL fails the condition on time, so it need not wait.
                let expires = expiries
                    .as_ref()
                    .map_or(i64::MAX, |times| if times[row] == i64::MAX { i64::MIN } else { times[row] });
                entries.entry(keys.row(row), expires).push(Entry { row: rows.row(row).into(), expires, matches });
            }
            return Ok(());
        }
        let mut going: HashMap<&[u8], Vec<&[u8]>> = HashMap::new();
        keys.iter().zip(rows.iter()).for_each(|(key, row)| going.entry(key).or_default().push(row));
        for (key, rows) in going {
            let Some(stored) = entries.get_mut(key) else { continue };
            remove_each(stored, &rows, |entry| &entry.row);
            if stored.is_empty() {
                entries.remove(key);
            }
        }
        Ok(())
    }

    fn expire(&mut self, side: usize, frontier: i64) -> Result<RecordBatch> {
        let (stored, mut unmatched) = (&mut self.stored[side], Vec::new());
        let reports = self.waits
            && matches!(self.shape.sides[side].alone, UnmatchedRows::Outer | UnmatchedRows::Anti | UnmatchedRows::Mark);
        if reports || frontier < i64::MAX || self.shape.sides[side].expiry.is_some() {
            stored.entries.expire(frontier, |entries| {
                let expired = entries.extract_if(.., |entry| entry.expires < frontier || frontier == i64::MAX);
                unmatched.extend(expired.filter(|entry| reports && entry.matches == 0));
                entries.iter().map(|entry| entry.expires).min()
            });
        }
        self.shape.alone(side, &stored.rows.decode(unmatched.iter().map(|entry| entry.row.as_ref()))?, false)
    }
}

impl Operator for Join {
    fn step(&mut self, inputs: Vec<Changes>, context: &mut Context) -> Result<Changes> {
        let mut out = Changes::default();
        for is_insert in [false, true] {
            for (side, input) in inputs.iter().enumerate() {
                for batch in if is_insert { &input.inserted } else { &input.deleted } {
                    self.apply(side, batch, is_insert, &mut out, context)?;
                }
            }
        }
        for side in 0..2 {
            out.push(true, self.expire(side, TimeColumn::frontier(&self.shape.sides[side].expiry, context.time))?);
        }
        // A row may have come and gone within the micro-batch.
        let mut out = out.consolidated()?;
        if !self.retracts {
            out.deleted.clear();
        }
        Ok(out)
    }

    fn size(&self) -> usize {
        self.stored
            .iter()
            .map(|side| side.entries.size(|entries| entries.iter().map(|entry| entry.row.len() + OVERHEAD).sum()))
            .sum()
    }

    fn state_name(&self) -> Option<&'static str> {
        Some("join")
    }

    fn save(&mut self, out: &mut StateWriter) -> Result<()> {
        for side in &self.stored {
            side.entries.save(&side.keys, out, |entries, out| {
                out.count(entries.len());
                entries.iter().flat_map(|entry| [entry.expires, entry.matches.into()]).for_each(|it| out.number(it));
            })?;
            out.rows(&side.rows, side.entries.values().flatten().map(|entry| entry.row.as_ref()))?;
        }
        Ok(())
    }

    fn restore(&mut self, saved: &mut StateReader) -> Result<()> {
        for side in &mut self.stored {
            let (keys, mut rows) = (saved.rows(&side.keys)?, saved.rows(&side.rows)?);
            let mut entry = |saved: &mut StateReader| {
                Ok(Entry { row: rows.next()?.into(), expires: saved.number()?, matches: saved.number()? as u32 })
            };
            side.entries.restore(keys, saved, |saved| saved.list(&mut entry))?;
        }
        Ok(())
    }
}
