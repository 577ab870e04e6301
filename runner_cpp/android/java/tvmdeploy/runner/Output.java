package tvmdeploy.runner;

import java.lang.reflect.Array;
import java.nio.Buffer;
import java.nio.ByteBuffer;

/**
 * An output of a session's last run. An array has to be of the tensor's own type, since nothing is
 * converted. Each copyTo takes a destination that is large enough, and returns how many of that
 * destination's elements it wrote.
 */
public final class Output extends Tensor {
  Output(Session session, int index) {
    super(session, true, index);
  }

  /** The shape in the last run, with every extent known. */
  public long[] getActualShape() {
    synchronized (session) {
      return Native.outputShape(session.handle(), index);
    }
  }

  public float[] toFloatArray() {
    return (float[]) toArray(float.class);
  }

  public double[] toDoubleArray() {
    return (double[]) toArray(double.class);
  }

  public byte[] toByteArray() {
    return (byte[]) toArray(byte.class);
  }

  public short[] toShortArray() {
    return (short[]) toArray(short.class);
  }

  public int[] toIntArray() {
    return (int[]) toArray(int.class);
  }

  public long[] toLongArray() {
    return (long[]) toArray(long.class);
  }

  public boolean[] toBooleanArray() {
    return (boolean[]) toArray(boolean.class);
  }

  /** Writes at the buffer's position, and does not move it. */
  public int copyTo(Buffer destination) {
    return copy(destination);
  }

  public int copyTo(float[] destination) {
    return copy(destination);
  }

  public int copyTo(double[] destination) {
    return copy(destination);
  }

  public int copyTo(byte[] destination) {
    return copy(destination);
  }

  public int copyTo(short[] destination) {
    return copy(destination);
  }

  public int copyTo(int[] destination) {
    return copy(destination);
  }

  public int copyTo(long[] destination) {
    return copy(destination);
  }

  public int copyTo(boolean[] destination) {
    return copy(destination);
  }

  /**
   * Returns a read-only direct buffer that every later run fills without a copy, in the native byte
   * order. The output must have no open axis.
   */
  public ByteBuffer bind() {
    return bindOnce();
  }

  Memory check(Object destination, long neededBytes) {
    Memory memory = Memory.destination(this, destination);
    if (memory.size < neededBytes) throw wrongSize(destination, memory, neededBytes);
    return memory;
  }

  int read(Memory room) {
    synchronized (session) {
      long handle = session.handle();
      long size =
          Native.getOutput(handle, index, room.owner, room.isDirect, room.offset, room.size);
      return (int) (size / room.unit);
    }
  }

  private long actualCount() {
    return hasVariableSize() ? product(getActualShape()) : getElementCount();
  }

  private int copy(Object destination) {
    synchronized (session) {
      return read(check(destination, actualCount() * getType().getByteSize()));
    }
  }

  private Object toArray(Class<?> primitive) {
    if (primitive != getType().primitive) {
      throw new IllegalStateException(
          this + " is not made of " + primitive + "s. Ask for a " + getType().primitive + "[].");
    }
    synchronized (session) {
      Object array = Array.newInstance(primitive, javaLength(actualCount()));
      copy(array);
      return array;
    }
  }
}
