//! Sorted maps against the standard library's, under checkpoints, restarts and spills.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use weir_core::row_codec::RowCodec;
use weir_core::state::StateReader;
use weir_core::{Changes, Result};
use weir_operators::state::{Key, SortedMap, StateTable, TableSpec};
use weir_operators::{Context, Operator};

use crate::harness::{Driver, INT, schema, to_batch, to_rows};

const HEADER: &[u8] = b"head";

type Reference = BTreeMap<Vec<u8>, Vec<u8>>;

/// Takes rows of a key and a seed. Each makes a random change to the key's map and to its reference, and compares them.
#[derive(Clone)]
struct Checker {
    codec: RowCodec,
    references: Arc<Mutex<BTreeMap<i64, Reference>>>,
    /// Long keys make a tree of many levels from few items.
    key_padding: usize,
}

impl Checker {
    fn random_key(&self, rng: &mut Rng) -> Vec<u8> {
        if rng.u16(..500) == 0 {
            return Vec::new();
        }
        let mut key = vec![7; self.key_padding];
        key.extend(rng.u16(..5000).to_be_bytes());
        key.resize(key.len() + rng.usize(..2) * 9, 0);
        key
    }

    fn change(&self, rng: &mut Rng, map: &mut SortedMap, table: &mut StateTable, model: &mut Reference) -> Result<()> {
        let count = [1, 3, 30, 400][rng.usize(..4)];
        let keys: Vec<Vec<u8>> = (0..count).map(|_| self.random_key(rng)).collect();
        let sorted = Vec::from_iter(BTreeSet::from_iter(keys.clone()));
        // Counts the first byte of a value up, and removes the item at every third.
        let step = |value: &mut [u8]| {
            value[0] = value[0].wrapping_add(1);
            !value[0].is_multiple_of(3)
        };
        let step_all = |model: &mut Reference| {
            for key in &sorted {
                if !step(model.entry(key.clone()).or_insert(vec![0, 0])) {
                    model.remove(key);
                }
            }
        };
        match rng.u8(..20) {
            0..4 => {
                for key in keys {
                    // A few values are too large for a node with narrow ends.
                    let value = vec![rng.u8(..); if rng.u16(..1500) == 0 { 70_000 } else { rng.usize(1..20) }];
                    assert_eq!(map.insert(table, &key, &value)?, model.insert(key, value).is_none());
                }
            }
            4..6 => {
                let keys = if rng.bool() { keys } else { sorted };
                map.extend(table, keys.iter().map(|key| (key, [1])))?;
                model.extend(keys.into_iter().map(|key| (key, vec![1])));
            }
            6..8 => {
                sorted.iter().try_for_each(|key| map.update(table, key, &[0, 0], step))?;
                step_all(model);
            }
            8..12 => {
                map.update_sorted(table, &sorted, &[0, 0], |_, value| step(value))?;
                step_all(model);
            }
            12..14 => {
                let present: Vec<_> = model.range(keys[0].clone()..).take(count).map(|(key, _)| key.clone()).collect();
                if rng.bool() {
                    map.update_sorted(table, &present, &[], |_, _| false)?;
                    model.retain(|key, _| present.binary_search(key).is_err());
                }
                for key in keys.iter().chain(&present) {
                    assert_eq!(map.remove(table, key)?, model.remove(key).is_some());
                }
            }
            14 => {
                let drained = map.drain_while(table, |key, _| key < &sorted[0][..])?;
                assert_eq!(drained, model.extract_if(..sorted[0].clone(), |_, _| true).count());
            }
            15 => {
                let from = &sorted[sorted.len() - 1];
                assert_eq!(map.drain_back_while(table, |key, _| key >= &from[..])?, model.split_off(from).len());
            }
            16 => {
                map.truncate(table, model.len().saturating_sub(count))?;
                (0..count).for_each(|_| drop(model.pop_last()));
            }
            17 => {
                let mut left = count;
                map.scan_mut(table, Bound::Included(&keys[0]), |_, value| {
                    value[0] ^= 1;
                    left -= 1;
                    left > 0
                })?;
                model.range_mut(keys[0].clone()..).take(count).for_each(|(_, value)| value[0] ^= 1);
            }
            18 => {
                map.scan_back_mut(table, Bound::Excluded(&sorted[0]), |_, value| {
                    value[0] ^= 2;
                    true
                })?;
                model.range_mut(..sorted[0].clone()).for_each(|(_, value)| value[0] ^= 2);
            }
            _ if rng.u8(..3) == 0 => {
                map.clear(table)?;
                model.clear();
            }
            _ => {}
        }
        Ok(())
    }

    fn compare(&self, rng: &mut Rng, map: &SortedMap, table: &mut StateTable, model: &Reference) -> Result<()> {
        fn slices<'a>((key, value): (&'a Vec<u8>, &'a Vec<u8>)) -> (&'a [u8], &'a [u8]) {
            (key, value)
        }
        assert_eq!((map.len(table), map.is_empty(table), map.header(table)), (model.len(), model.is_empty(), HEADER));
        assert_eq!(map.first(table)?, model.first_key_value().map(slices));
        assert_eq!(map.last(table)?, model.last_key_value().map(slices));
        let key = self.random_key(rng);
        assert_eq!(map.get(table, &key)?, model.get(&key).map(Vec::as_slice));

        let present = model.range(key.clone()..).next().map_or(&key, |(key, _)| key);
        let key: &[u8] = if rng.bool() { present } else { &key };
        let bound = [Bound::Unbounded, Bound::Included(key), Bound::Excluded(key)][rng.usize(..3)];
        let mut upwards = model.range::<[u8], _>((bound, Bound::Unbounded)).map(slices);
        map.scan(table, bound, |key, value| {
            assert_eq!(Some((key, value)), upwards.next());
            true
        })?;
        let mut downwards = model.range::<[u8], _>((Bound::Unbounded, bound)).map(slices).rev();
        map.scan_back(table, bound, |key, value| {
            assert_eq!(Some((key, value)), downwards.next());
            true
        })?;
        assert_eq!((upwards.next(), downwards.next()), (None, None));
        Ok(())
    }
}

impl Operator for Checker {
    fn tables(&self) -> Vec<TableSpec> {
        vec![TableSpec::default()]
    }

    fn partition_key(&self, _: usize) -> Option<&RowCodec> {
        Some(&self.codec)
    }

    /// A row with no seed deletes its map.
    fn process(&self, inputs: Vec<Changes>, state: &mut [StateTable], _: &mut Context) -> Result<Changes> {
        for batch in Changes::all_inserted(inputs) {
            let keys = self.codec.encode(&batch)?;
            let rows = to_rows(&[batch]);
            state[0].for_each_entry(&Key::of_each(&keys), HEADER, |table, row, entry| {
                let mut references = self.references.lock();
                let model = references.entry(rows[row][0].unwrap()).or_default();
                let mut map = SortedMap::new(entry, HEADER.len());
                let Some(seed) = rows[row][1] else {
                    model.clear();
                    return map.delete(table);
                };
                let mut rng = Rng::with_seed(seed as u64);
                self.change(&mut rng, &mut map, table, model)?;
                self.compare(&mut rng, &map, table, model)
            })?;
        }
        Ok(Changes::default())
    }

    fn migrate(&self, _: &mut StateReader, _: &mut [StateTable], _: &mut Context) -> Result<()> {
        unreachable!()
    }
}

#[test]
fn a_sorted_map_equals_the_standard_one() {
    const MAPS: i64 = 2;
    let rows = schema(&[INT; 2]);
    for (seed, key_padding) in (0..6).zip([0, 0, 0, 300, 30, 1100]) {
        let codec = RowCodec::for_keys(&rows, [0]).unwrap();
        let checker = Checker { codec, references: Arc::default(), key_padding };
        let new_operator = || -> Box<dyn Operator> { Box::new(checker.clone()) };
        let mut driver = Driver::new(&new_operator, seed);
        let mut rng = Rng::with_seed(seed);
        for _ in 0..12 {
            let changes = (0..rng.usize(1..12)).map(|_| vec![Some(rng.i64(0..MAPS)), Some(rng.i64(..))]);
            driver.process(vec![Changes::inserts(vec![to_batch(&rows, changes)])]);
            driver.disturb();
        }
        let deletes = (0..MAPS).map(|key| vec![Some(key), None]);
        driver.process(vec![Changes::inserts(vec![to_batch(&rows, deletes)])]);
    }
}
