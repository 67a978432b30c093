//! Tests of Larch with real processes, real clients and real faults.
