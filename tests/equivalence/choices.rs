//! Random choices that can be made again with a part left out, or with one setting changed.

use std::cell::RefCell;
use std::collections::BTreeSet;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// Names a part, a row or a setting among those that one seed generates.
pub type Id = u64;

/// All that decides what is generated.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Recipe {
    pub seed: u64,
    /// The parts and rows to leave out.
    pub omitted: BTreeSet<Id>,
    /// The subquery that stands in for the whole query.
    pub root: Option<Id>,
    /// The setting that takes its next value.
    pub edited: Option<Id>,
}

impl Recipe {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    pub fn without(&self, ids: &[Id]) -> Self {
        let mut recipe = self.clone();
        recipe.omitted.extend(ids);
        recipe
    }
}

/// What another recipe could change, of that which was generated.
#[derive(Clone, Default)]
pub struct Outline {
    /// Each part comes before those inside it.
    pub parts: Vec<Id>,
    pub rows: Vec<Id>,
    pub subqueries: Vec<Id>,
    /// Those of the last operator alone.
    pub settings: Vec<Id>,
}

/// Its methods take `&self`, so that calls can nest as the SQL does.
pub struct Choices {
    pub recipe: Recipe,
    pub outline: RefCell<Outline>,
    rng: RefCell<Rng>,
}

impl Choices {
    pub fn new(recipe: &Recipe) -> Self {
        Self { recipe: recipe.clone(), outline: RefCell::default(), rng: RefCell::new(Rng::with_seed(recipe.seed)) }
    }

    pub fn id(&self) -> Id {
        self.rng.borrow_mut().u64(..)
    }

    pub fn below(&self, limit: usize) -> usize {
        (self.id() % limit as u64) as usize
    }

    pub fn percent(&self, chance: usize) -> bool {
        self.below(100) < chance
    }

    pub fn pick<T: Clone>(&self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    /// One of the `options` that pass the test, if any does.
    pub fn pick_where<T: Clone>(&self, options: &[T], test: impl Fn(&T) -> bool) -> Option<T> {
        let passing: Vec<&T> = options.iter().filter(|option| test(option)).collect();
        passing.get(self.below(passing.len().max(1))).copied().cloned()
    }

    /// Builds from a seed of its own, so that the choices after it do not depend on how many it makes.
    pub fn seeded<T>(&self, seed: u64, build: impl FnOnce() -> T) -> T {
        let outer = self.rng.replace(Rng::with_seed(seed));
        let built = build();
        self.rng.replace(outer);
        built
    }

    /// Builds something with this `chance` in a hundred, unless the recipe leaves it out.
    pub fn part<T>(&self, chance: usize, build: impl FnOnce() -> T) -> Option<T> {
        let id = self.id();
        if !self.percent(chance) || self.recipe.omitted.contains(&id) {
            return None;
        }
        self.outline.borrow_mut().parts.push(id);
        Some(self.seeded(id, build))
    }

    /// Whether the recipe keeps the next row of the data.
    pub fn keeps_row(&self) -> bool {
        let id = self.id();
        let is_kept = !self.recipe.omitted.contains(&id);
        if is_kept {
            self.outline.borrow_mut().rows.push(id);
        }
        is_kept
    }

    /// Picks something that a user might edit between two runs of a job, such as a limit or the kind of a join.
    pub fn setting<T: Clone>(&self, options: &[T]) -> T {
        let id = self.id();
        self.outline.borrow_mut().settings.push(id);
        let index = (id % options.len() as u64) as usize + usize::from(self.recipe.edited == Some(id));
        options[index % options.len()].clone()
    }

    /// Forgets the settings so far. Only the last operator is edited: an edit further in rightly applies to new
    /// rows alone, and batch mode cannot say what the operators after it then give.
    pub fn begin_operator(&self) {
        self.outline.borrow_mut().settings.clear();
    }
}
