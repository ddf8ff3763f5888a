//! Makes a failing job small, by leaving out whatever it fails without.

use std::time::{Duration, Instant};

use super::choices::Recipe;
use super::compare::check;
use super::job::Job;

/// After this long, the smallest job so far has to do.
const MAX_TIME: Duration = Duration::from_secs(120);

struct Shrinker {
    recipe: Recipe,
    job: Job,
    kind: String,
    detail: String,
    deadline: Instant,
}

impl Shrinker {
    /// Takes the `recipe` if its job is shorter, and fails in the same way.
    fn attempt(&mut self, recipe: Recipe) -> bool {
        let job = Job::generate(&recipe);
        if job.to_string().len() >= self.job.to_string().len() || Instant::now() > self.deadline {
            return false;
        }
        let Err(problem) = check(&job) else { return false };
        let Some((_, detail)) = problem.as_failure().filter(|(kind, _)| *kind == self.kind) else { return false };
        self.detail = detail.into();
        self.recipe = recipe;
        self.job = job;
        true
    }

    fn take_a_subquery(&mut self) {
        // The innermost come first.
        for id in self.job.outline.subqueries.clone() {
            if self.attempt(Recipe { root: Some(id), ..self.recipe.clone() }) {
                return;
            }
        }
    }

    fn omit_parts(&mut self) {
        for id in self.job.outline.parts.clone().into_iter().rev() {
            self.attempt(self.recipe.without(&[id]));
        }
    }

    fn omit_rows(&mut self) {
        for size in [32, 8, 3, 1] {
            for ids in self.job.outline.rows.clone().chunks(size) {
                self.attempt(self.recipe.without(ids));
            }
        }
    }
}

/// A small job that fails as that of the `seed` does, and how it fails.
pub fn reproduction(seed: u64, kind: &str, detail: &str) -> String {
    let recipe = Recipe::new(seed);
    let job = Job::generate(&recipe);
    let mut shrinker =
        Shrinker { recipe, job, kind: kind.into(), detail: detail.into(), deadline: Instant::now() + MAX_TIME };
    shrinker.take_a_subquery();
    shrinker.omit_parts();
    shrinker.omit_rows();
    shrinker.omit_parts();
    format!("seed {seed}: {kind}\n{}\n{}", shrinker.detail, shrinker.job)
}
