//! Rewrites a pattern of Java's so that it means the same to the `regex` crate.

use std::ops::Range;

use regex_syntax::ast::{self, AssertionKind, Ast, ClassAsciiKind, ClassSet, ClassSetItem, Flag};

use super::BREAK_GROUP;

const POSIX_CLASSES: &str = "Lower Upper Alpha Digit Alnum Punct Graph Print Blank Cntrl XDigit Space";

/// Finds the forms that Java and the `regex` crate both accept, and read differently.
pub struct OtherMeanings;

impl ast::Visitor for OtherMeanings {
    type Output = ();
    type Err = &'static str;

    fn finish(self) -> Result<(), Self::Err> {
        Ok(())
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        let flags = match node {
            Ast::Repetition(outer) if matches!(*outer.ast, Ast::Repetition(_)) => {
                return Err("a possessive repeat; leave out its `+`");
            }
            Ast::Flags(set) => Some(&set.flags),
            Ast::Group(group) => group.flags(),
            _ => None,
        };
        if flags.is_some_and(|flags| flags.flag_state(Flag::SwapGreed).is_some()) {
            return Err("the flag U; write \\p{L} and the like");
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        match item {
            ClassSetItem::Ascii(_) => Err("a POSIX class; write \\p{Alpha} and the like"),
            _ => Ok(()),
        }
    }

    fn visit_class_set_binary_op_pre(&mut self, both: &ast::ClassSetBinaryOp) -> Result<(), Self::Err> {
        match both.kind {
            ast::ClassSetBinaryOpKind::Intersection => Ok(()),
            _ => Err("`--` or `~~` in a class; put a backslash before each"),
        }
    }
}

/// Rewrites what starts with a backslash. Java's classes such as `\d` hold only ASCII.
pub fn translate_escapes(pattern: &str) -> String {
    let mut out = String::new();
    let mut rest = pattern;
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
            'v' => out += r"[\n-\r\x85\x{2028}\x{2029}]",
            'Q' => {
                let (text, after) = rest.split_once("\\E").unwrap_or((rest, ""));
                out += &regex::escape(text);
                rest = after;
            }
            'p' | 'P'
                if let Some((class, after)) = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'))
                    && POSIX_CLASSES.split(' ').any(|it| it == class) =>
            {
                out += &format!("[[:{}{}:]]", if letter == 'P' { "^" } else { "" }, class.to_lowercase());
                rest = after;
            }
            _ if letter.is_ascii_alphanumeric() || letter == '\u{0}' => out.extend(['\\', letter]),
            _ => out += &regex::escape(&letter.to_string()),
        }
    }
    out + rest
}

#[derive(Clone, Copy, Default)]
struct Flags {
    ignores_case: bool,
    unicode_case: bool,
    multi_line: bool,
    dot_matches_all: bool,
}

impl Flags {
    fn set(&mut self, written: &ast::Flags) {
        let state = |flag, old| written.flag_state(flag).unwrap_or(old);
        self.ignores_case = state(Flag::CaseInsensitive, self.ignores_case);
        self.unicode_case = state(Flag::Unicode, self.unicode_case);
        self.multi_line = state(Flag::MultiLine, self.multi_line);
        self.dot_matches_all = state(Flag::DotMatchesNewLine, self.dot_matches_all);
    }

    fn folds_only_ascii(self) -> bool {
        self.ignores_case && !self.unicode_case
    }
}

/// Rewrites `.`, `^`, `$`, and the letters under `(?i)`.
#[derive(Default)]
pub struct Translation<'a> {
    pattern: &'a str,
    /// Whether `$` is to take in a line break that ends the text.
    takes_break: bool,
    flags: Flags,
    /// Each stretch of the pattern that is replaced, in order.
    edits: Vec<(Range<usize>, String)>,
    /// How many `$` stand for the end of the text.
    pub dollars: usize,
    pub has_inner_dollar: bool,
    pub has_line_start: bool,
}

impl<'a> Translation<'a> {
    pub fn of(pattern: &'a str, tree: &Ast, takes_break: bool) -> Self {
        let mut translation = Self { pattern, takes_break, ..Self::default() };
        translation.visit(tree, true);
        translation
    }

    pub fn text(&self) -> String {
        let mut out = String::new();
        let mut done = 0;
        for (range, text) in &self.edits {
            out += &self.pattern[done..range.start];
            out += text;
            done = range.end;
        }
        out + &self.pattern[done..]
    }

    fn replace(&mut self, span: &ast::Span, text: impl Into<String>) {
        self.edits.push((span.start.offset..span.end.offset, text.into()));
    }

    fn insert(&mut self, at: ast::Position, text: impl Into<String>) {
        self.edits.push((at.offset..at.offset, text.into()));
    }

    /// `is_last` says that nothing has to match after `node`.
    fn visit(&mut self, node: &Ast, is_last: bool) {
        match node {
            Ast::Flags(set) => self.flags.set(&set.flags),
            Ast::Dot(span) if !self.flags.dot_matches_all => self.replace(span, r"[^\n\r\x85\x{2028}\x{2029}]"),
            Ast::Assertion(assertion) => self.visit_assertion(assertion, is_last),
            // Unicode also folds the Kelvin sign to `k`, and the long s to `s`.
            Ast::Literal(letter)
                if self.flags.folds_only_ascii() && (!letter.c.is_ascii() || "kKsS".contains(letter.c)) =>
            {
                let own = u32::from(letter.c);
                self.replace(&letter.span, format!(r"(?-i:[\x{{{own:x}}}{}])", other_case(letter.c, letter.c)));
            }
            Ast::ClassBracketed(class) if self.flags.folds_only_ascii() => {
                self.insert(class.span.start, "(?-i:");
                self.fold_set(&class.kind);
                self.insert(class.span.end, ")");
            }
            Ast::Repetition(repeat) => {
                self.visit(&repeat.ast, is_last && repeat.op.kind == ast::RepetitionKind::ZeroOrOne);
            }
            Ast::Group(group) => {
                let outer = self.flags;
                if let Some(flags) = group.flags() {
                    self.flags.set(flags);
                }
                self.visit(&group.ast, is_last);
                self.flags = outer;
            }
            Ast::Alternation(choices) => choices.asts.iter().for_each(|choice| self.visit(choice, is_last)),
            Ast::Concat(parts) => {
                for (index, part) in parts.asts.iter().enumerate() {
                    self.visit(part, is_last && index + 1 == parts.asts.len());
                }
            }
            _ => {}
        }
    }

    fn visit_assertion(&mut self, assertion: &ast::Assertion, is_last: bool) {
        match assertion.kind {
            AssertionKind::StartLine if self.flags.multi_line => {
                self.has_line_start = true;
                self.replace(&assertion.span, "(?R:^)");
            }
            AssertionKind::EndLine if self.flags.multi_line => self.replace(&assertion.span, "(?R:$)"),
            AssertionKind::EndLine => {
                self.dollars += 1;
                self.has_inner_dollar |= !is_last;
                if self.takes_break {
                    let line_break = r"(?mR:$)(?:\r\n|\r|\n)?|[\x85\x{2028}\x{2029}]";
                    self.replace(&assertion.span, format!(r"(?:(?P<{BREAK_GROUP}{}>{line_break})\z)", self.dollars));
                }
            }
            _ => {}
        }
    }

    /// Adds the other case of each ASCII letter in a class.
    fn fold_set(&mut self, set: &ClassSet) {
        match set {
            ClassSet::Item(item) => self.fold_item(item),
            ClassSet::BinaryOp(both) => {
                self.fold_set(&both.lhs);
                self.fold_set(&both.rhs);
            }
        }
    }

    fn fold_item(&mut self, item: &ClassSetItem) {
        match item {
            ClassSetItem::Literal(letter) => self.insert(letter.span.end, other_case(letter.c, letter.c)),
            ClassSetItem::Range(range) => self.insert(range.span.end, other_case(range.start.c, range.end.c)),
            ClassSetItem::Ascii(class) if matches!(class.kind, ClassAsciiKind::Lower | ClassAsciiKind::Upper) => {
                self.replace(&class.span, if class.negated { "[:^alpha:]" } else { "[:alpha:]" });
            }
            ClassSetItem::Bracketed(class) => self.fold_set(&class.kind),
            ClassSetItem::Union(union) => union.items.iter().for_each(|item| self.fold_item(item)),
            _ => {}
        }
    }
}

/// The other case of the ASCII letters from `first` to `last`, as ranges of a class.
fn other_case(first: char, last: char) -> String {
    let mut ranges = String::new();
    let low = first.max('a');
    let high = last.min('z');
    if low <= high {
        ranges += &format!("{}-{}", low.to_ascii_uppercase(), high.to_ascii_uppercase());
    }
    let low = first.max('A');
    let high = last.min('Z');
    if low <= high {
        ranges += &format!("{}-{}", low.to_ascii_lowercase(), high.to_ascii_lowercase());
    }
    ranges
}
