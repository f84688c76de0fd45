//! Tells a guest's reset from a pause.
//!
//! QEMU before 8.2 and User-mode Linux send no message for a reset. They stop or disable the rings
//! just as for a pause, and the two differ only in the rings that are started afterwards.

/// A ring's set-up and contents at one moment.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Checkpoint {
    pub(super) size: u32,
    pub(super) areas: Option<[u64; 3]>,
    /// The bytes of the descriptor area and of the driver area, if they can be read.
    pub(super) contents: Option<[Vec<u8>; 2]>,
}

impl Checkpoint {
    /// Whether a ring that starts as `self`, at the base where it stopped, is a new one.
    ///
    /// A new ring `is_at_start`, but so is one that has served nothing, or whole laps. Its contents
    /// decide then. A guest can add requests to a stopped ring, so for a working device only a zeroed
    /// table counts. For one that `is_broken`, any change is a reason to try again.
    pub(super) fn replaces(&self, earlier: &Self, is_at_start: bool, is_broken: bool) -> bool {
        let is_zeroed = |[descriptors, _]: &[Vec<u8>; 2]| descriptors.iter().all(|&byte| byte == 0);
        (self.size, self.areas) != (earlier.size, earlier.areas)
            || is_at_start
                && self.contents != earlier.contents
                && (is_broken || self.contents.as_ref().is_some_and(is_zeroed))
    }
}
