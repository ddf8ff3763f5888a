//! Java's regular expressions, in the terms of the `regex` crate.

use regex::Regex;
use regex_syntax::ast::{self, Ast};

use crate::{Error, Result};

/// Finds the forms that Java and the `regex` crate both accept, and read differently.
struct OtherMeanings;

impl ast::Visitor for OtherMeanings {
    type Output = ();
    type Err = &'static str;

    fn finish(self) -> Result<(), Self::Err> {
        Ok(())
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        match node {
            Ast::Repetition(outer) if matches!(*outer.ast, Ast::Repetition(_)) => {
                Err("a possessive repeat; leave out its `+`")
            }
            _ => Ok(()),
        }
    }

    fn visit_class_set_item_pre(&mut self, item: &ast::ClassSetItem) -> Result<(), Self::Err> {
        match item {
            ast::ClassSetItem::Ascii(_) => Err("a POSIX class; write \\p{Alpha} and the like"),
            _ => Ok(()),
        }
    }
}

/// Compiles a Java regular expression, whose classes such as `\d` hold only ASCII.
pub fn java_regex(pattern: &str) -> Result<Regex> {
    if let Ok(tree) = ast::parse::Parser::new().parse(pattern)
        && let Err(form) = ast::visit(&tree, OtherMeanings)
    {
        return Err(Error::new(format!("the regular expression '{pattern}' has {form}")));
    }
    let (mut out, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('\\') {
        out += before;
        let mut letters = after.chars();
        let letter = letters.next().unwrap_or('\u{0}');
        rest = letters.as_str();
        match letter {
            'd' => out += "[0-9]",
            'D' => out += "[^0-9]",
            'w' => out += "[[:word:]]",
            'W' => out += "[[:^word:]]",
            's' => out += "[[:space:]]",
            'S' => out += "[[:^space:]]",
            'Q' => {
                let (text, after) = rest.split_once("\\E").unwrap_or((rest, ""));
                (out, rest) = (out + &regex::escape(text), after);
            }
            'p' if let Some((class, after)) = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'))
                && "Lower Upper Alpha Digit Alnum Punct Graph Print Blank Cntrl XDigit Space"
                    .split(' ')
                    .any(|it| it == class) =>
            {
                (out, rest) = (format!("{out}[[:{}:]]", class.to_lowercase()), after);
            }
            _ if letter.is_ascii_alphanumeric() || letter == '\u{0}' => out.extend(['\\', letter]),
            _ => out += &regex::escape(&letter.to_string()),
        }
    }
    Regex::new(&(out + rest)).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.rsplit("error: ").next().unwrap_or_default().to_owned();
        Error::new(format!("the regular expression '{pattern}' cannot be used: {cause}"))
    })
}
