//! An `Arc` that a call can hold without touching its count.
//!
//! A `'static` future must own the state that it reports to, and counting that reference up and down costs more
//! than admission itself once two cores do it. So a finished call leaves its reference for the thread's next one.
//! The price is that each thread may keep one unused value alive.

use std::{cell::Cell, ops::Deref, sync::Arc, thread::LocalKey};

pub type Spare<T> = Cell<Option<Arc<T>>>;

/// A type with a thread-local place for a spare reference.
pub trait Recycled: Sized + 'static {
    const SPARE: &'static LocalKey<Spare<Self>>;
}

pub struct Handle<T: Recycled>(Option<Arc<T>>);

impl<T: Recycled> Handle<T> {
    #[inline]
    pub fn new(shared: &Arc<T>) -> Self {
        let spare = T::SPARE.try_with(Cell::take).ok().flatten();
        Self(spare.filter(|spare| Arc::ptr_eq(spare, shared)).or_else(|| Some(shared.clone())))
    }

    /// Does what a drop does, where that would not be inlined. The handle must then be forgotten.
    #[inline(always)]
    pub fn recycle(&mut self) {
        let _ = T::SPARE.try_with(|spare| spare.set(self.0.take()));
    }
}

impl<T: Recycled> Deref for Handle<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("a recycled handle is not used")
    }
}

impl<T: Recycled> Drop for Handle<T> {
    #[inline]
    fn drop(&mut self) {
        self.recycle();
    }
}
