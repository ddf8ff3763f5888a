//! The options of a table or stream as text.

use crate::{Error, Result};

/// Options as they were written: pairs of a name in lower case and a value. Of a repeated name, the last counts.
pub struct WrittenOptions<'a>(pub &'a [(String, String)]);

impl WrittenOptions<'_> {
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    /// What the value of the option `name` stands for. It must be one of the `choices`, in any case.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(value) = self.text(name) else { return Ok(None) };
        match choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(value)) {
            Some(&(_, chosen)) => Ok(Some(chosen)),
            None => Err(Error::unknown(&format!("`{name}`"), value, choices.iter().map(|(choice, _)| choice))),
        }
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.choice(name, &[("true", true), ("false", false)])
    }
}
