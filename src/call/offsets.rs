//! Checks the values of `offs`, where the host has them.

use crate::common::error::refuse;
use crate::{DType, Error, Result, Tensor};

/// Each group's end row, if the ends never decrease and never pass `rows`.
pub fn group_ends(offs: &Tensor<&[u8]>, rows: usize) -> Result<Vec<usize>> {
    check_layout(offs)?;
    let mut start = 0;
    let checked = offs.values().enumerate().map(|(group, end)| {
        let end = end as i64;
        if end < start || end > rows as i64 {
            return Err(bad_offsets(group, start, end, rows));
        }
        start = end;
        Ok(end as usize)
    });
    checked.collect()
}

pub(super) fn check_layout<D>(offs: &Tensor<D>) -> Result<()> {
    if !matches!(offs.dtype, DType::I32 | DType::I64) {
        refuse!(Type, "`offs` has type {}; expected int32 or int64", offs.dtype);
    }
    if offs.shape.len() != 1 {
        refuse!(Argument, "`offs` has shape {:?}; expected [groups], each group's end row", offs.shape);
    }
    Ok(())
}

/// The error for a group that would run from `start` to `end`.
pub fn bad_offsets(group: usize, start: i64, end: i64, rows: usize) -> Error {
    Error::Argument(if end < start {
        format!(
            "`offs` decreases from {start} to {end} at index {group}; expected each group's end row, \
             which is the running sum of the group sizes"
        )
    } else {
        format!("`offs` is {end} at index {group}; expected at most {rows}, the number of rows")
    })
}
