//! What a tensor or a value varies along.

use std::fmt;

/// The first axis. A row lies in one group, so each variant includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Along {
    /// The same in every row.
    #[default]
    None,
    /// `group`
    Group,
    /// `row`
    Row,
}

/// The second axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Across {
    /// The same in every column.
    #[default]
    None,
    /// `col`
    Col,
    /// `2*col`
    Pair,
}

/// The axes of an input, an output or a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Axes {
    /// `row`, `group` or neither.
    pub along: Along,
    /// `col`, `2*col` or neither.
    pub across: Across,
}

/// How often a value changes inside a tile, which lies in one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Tile,
    Col,
    Row,
    Element,
}

impl Axes {
    pub(crate) const ROW: Self = Self { along: Along::Row, across: Across::None };
    pub(crate) const ELEMENT: Self = Self { along: Along::Row, across: Across::Col };

    /// Whether there is a value for every row and column.
    pub fn is_element(self) -> bool {
        self.level() == Level::Element
    }

    /// 2 with `2*col`, and otherwise 1.
    pub fn halves(self) -> usize {
        if self.across == Across::Pair { 2 } else { 1 }
    }

    /// The shape of a tensor with these axes.
    pub fn shape(self, groups: usize, rows: usize, cols: usize) -> Vec<usize> {
        let along = [None, Some(groups), Some(rows)][self.along as usize];
        along.into_iter().chain((self.across != Across::None).then(|| cols * self.halves())).collect()
    }

    pub(crate) fn level(self) -> Level {
        match (self.along == Along::Row, self.across != Across::None) {
            (false, false) => Level::Tile,
            (false, true) => Level::Col,
            (true, false) => Level::Row,
            (true, true) => Level::Element,
        }
    }

    /// The axes of a value computed from values with these two.
    pub(crate) fn join(self, other: Self) -> Self {
        Self { along: self.along.max(other.along), across: self.across.max(other.across) }
    }

    /// The strides of a tensor with these axes along and across; 0 where it has no such axis.
    pub(crate) fn strides(self, strides: &[usize]) -> (usize, usize) {
        let along = if self.along == Along::None { 0 } else { strides[0] };
        (along, if self.across == Across::None { 0 } else { strides[strides.len() - 1] })
    }
}

/// As they are written after a name: `[row, 2*col]`, or nothing.
impl fmt::Display for Axes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let along = [None, Some("group"), Some("row")][self.along as usize];
        let across = [None, Some("col"), Some("2*col")][self.across as usize];
        let words: Vec<_> = along.into_iter().chain(across).collect();
        if words.is_empty() { Ok(()) } else { write!(f, "[{}]", words.join(", ")) }
    }
}
