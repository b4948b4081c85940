// ---- Elements whose type is known only at run time ----

enum Type : u32 { {{types}} };

DEVICE f64 read(const void* data, Type type, u64 at) {
  __builtin_assume(__isGlobal(data));
  switch (type) {
    case Bf16: return unpack<bf16>(static_cast<const u16*>(data)[at], 0);
    case F16: return unpack<f16>(static_cast<const u16*>(data)[at], 0);
    case F32: return static_cast<const f32*>(data)[at];
    case F64: return static_cast<const f64*>(data)[at];
    case I8: return static_cast<const i8*>(data)[at];
    case I16: return static_cast<const i16*>(data)[at];
    case I32: return static_cast<const i32*>(data)[at];
    case I64: return static_cast<const i64*>(data)[at];
    default: return static_cast<const u8*>(data)[at];
  }
}

DEVICE void write(void* data, Type type, u64 at, f64 value) {
  __builtin_assume(__isGlobal(data));
  switch (type) {
    case Bf16: static_cast<u16*>(data)[at] = pack<bf16>(value, 0); break;
    case F16: static_cast<u16*>(data)[at] = pack<f16>(value, 0); break;
    case F64: static_cast<f64*>(data)[at] = value; break;
    case U8: static_cast<u8*>(data)[at] = value; break;
    case I32: static_cast<i32*>(data)[at] = __double2int_rz(value); break;  // saturates, so bad offsets stay bad
    default: static_cast<f32*>(data)[at] = value;
  }
}
