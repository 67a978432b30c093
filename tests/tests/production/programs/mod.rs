//! Our programs and library on a listener that asks who they are.
