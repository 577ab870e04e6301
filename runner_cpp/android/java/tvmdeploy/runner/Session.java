package tvmdeploy.runner;

import android.content.Context;
import java.io.File;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.logging.Logger;

/**
 * A loaded package.
 *
 * <pre>{@code
 * Session.fromAsset(context, "net.tar").use { session ->
 *   session.input("image").set(pixels)
 *   session.run()
 *   val scores = session.output("scores").toFloatArray()
 * }
 * }</pre>
 *
 * <p>Any thread may use a session. Calls on it and on its tensors take turns, by synchronizing on
 * the session, so close waits for a run. After that they throw an IllegalStateException.
 */
public final class Session implements AutoCloseable {
  /** Android sends this to logcat. */
  static final Logger LOG = Logger.getLogger("tvmdeploy");

  /** The bound buffers, which the runner points into. */
  private final List<Object> borrowed = new ArrayList<>();
  private final List<Input> inputs = new ArrayList<>();
  private final List<Output> outputs = new ArrayList<>();
  private final List<String> methods = new ArrayList<>();
  /** Held to release `handle`, and by interrupt, which cannot wait for the session's own lock. */
  private final Object handleLock = new Object();
  private Source source;
  private Environment environment;
  private volatile long handle;
  private int threads;
  private String method;
  private String variant;
  private String gpuName;
  private String fallbackReason;

  private Session() {}

  public static Session fromAsset(Context context, String name) {
    return fromAsset(context, name, new Options());
  }

  /** Maps an asset where it lies in the APK. A compressed one has to be unpacked first. */
  public static Session fromAsset(Context context, String name, Options options) {
    return open(new AssetSource(context, name), options);
  }

  public static Session fromFile(File file) {
    return fromFile(file, new Options());
  }

  /** Maps a tar or a folder. While the session is open, replace it only by renaming. */
  public static Session fromFile(File file, Options options) {
    return open(new Source.OfFile(file), options);
  }

  public static Session fromBuffer(ByteBuffer buffer) {
    return fromBuffer(buffer, new Options());
  }

  /**
   * Reads a tar from the buffer's position to its limit. A read-only direct buffer, such as a
   * mapped file, is used in place and must not change while the session is open. Others are copied.
   */
  public static Session fromBuffer(ByteBuffer buffer, Options options) {
    return open(new Source.OfBuffer(buffer), options);
  }

  private static Session open(Source source, Options options) {
    Session session = new Session();
    try {
      session.load(source, options);
    } catch (RuntimeException | Error failure) {
      session.close();
      throw failure;
    }
    return session;
  }

  private synchronized void load(Source source, Options options) {
    File folder = options.programCacheFolder;
    environment = Environment.acquire(options.threads);
    handle =
        Native.create(
            environment.handle,
            folder != null,
            options.verifyWeights,
            options.memoryLimit,
            folder != null ? Native.encode(source.programCacheIn(folder).getPath()) : null,
            Native.encode(options.openClLibrary),
            Native.encode(options.openClDevice),
            Native.encode(options.method),
            Native.encode(options.variant));
    this.source = source;
    source.open(handle, options.key);
    describe(options);
  }

  public Session share() {
    return share(new Options());
  }

  /**
   * Opens another session on the same weights, code and threads, with tensors and state of its own.
   * Of the options, it takes only method, variant and state; the first two default to this
   * session's. The two sessions may run at the same time, and be closed in any order.
   */
  public synchronized Session share(Options options) {
    Session session = new Session();
    try {
      session.loadShared(this, options);
    } catch (RuntimeException | Error failure) {
      session.close();
      throw failure;
    }
    return session;
  }

  /** The caller holds the other session's lock. */
  private synchronized void loadShared(Session other, Options options) {
    handle =
        Native.share(other.handle(), Native.encode(options.method), Native.encode(options.variant));
    environment = other.environment.retain();
    source = other.source;
    describe(options);
  }

  /**
   * Makes a generator of tokens on this session's weights, code and threads. The session may be
   * closed at once, or make further generators.
   */
  public synchronized Generator newGenerator() {
    return Generator.of(Native.createGenerator(handle()), environment, source);
  }

  private void describe(Options options) {
    logWarnings();
    threads = Native.threads(handle);
    method = Native.decode(Native.method(handle));
    variant = Native.decode(Native.variant(handle));
    for (byte[] name; (name = Native.methodAt(handle, methods.size())) != null; ) {
      methods.add(Native.decode(name));
    }
    gpuName = Native.decode(Native.openClDevice(handle));
    fallbackReason = Native.decode(Native.fallbackReason(handle));
    for (int i = 0; i < Native.tensorCount(handle, false); i++) inputs.add(new Input(this, i));
    for (int i = 0; i < Native.tensorCount(handle, true); i++) outputs.add(new Output(this, i));
    for (Map.Entry<String, String> state : options.states.entrySet()) {
      Native.bindState(handle, output(state.getValue()).index, input(state.getKey()).index);
    }
  }

  /** In the model's order. */
  public List<Input> getInputs() {
    return Collections.unmodifiableList(inputs);
  }

  public List<Output> getOutputs() {
    return Collections.unmodifiableList(outputs);
  }

  public Input input(String name) {
    return find(inputs, "input", name);
  }

  public Output output(String name) {
    return find(outputs, "output", name);
  }

  public int getThreads() {
    return threads;
  }

  /** The package's entry points, the default one first. */
  public List<String> getMethods() {
    return Collections.unmodifiableList(methods);
  }

  public String getMethod() {
    return method;
  }

  public String getVariant() {
    return variant;
  }

  /** The OpenCL device's name, or null on the CPU. */
  public String getGpuName() {
    return gpuName;
  }

  /** Why the CPU stands in for the GPU that was asked for, or null. */
  public String getFallbackReason() {
    return fallbackReason;
  }

  /** Returns when the outputs are ready. Every input but the states must have been set or bound. */
  public synchronized void run() {
    Native.run(handle());
    logWarnings();
  }

  /**
   * Sets inputs, runs, and fills outputs, with no other thread's call in between. The maps hold
   * arrays or buffers by tensor name. If any of them is refused, nothing has changed. An output's
   * needs room for getElementCount elements, or with open inputs for what the run turns out to give.
   */
  public synchronized void run(Map<String, ?> values, Map<String, ?> destinations) {
    Memory[] sources = new Memory[inputs.size()];
    for (Map.Entry<String, ?> entry : values.entrySet()) {
      Input input = input(entry.getKey());
      sources[input.index] = input.check(entry.getValue());
    }
    boolean isOpen = false;
    for (Input input : inputs) isOpen |= input.hasVariableSize();
    Memory[] rooms = new Memory[outputs.size()];
    for (Map.Entry<String, ?> entry : destinations.entrySet()) {
      Output output = output(entry.getKey());
      long needed = isOpen && output.hasVariableSize() ? 0 : output.getByteSize();
      rooms[output.index] = output.check(entry.getValue(), needed);
    }
    for (Input input : inputs) {
      if (sources[input.index] != null) input.write(sources[input.index]);
    }
    run();
    for (Output output : outputs) {
      if (rooms[output.index] != null) output.read(rooms[output.index]);
    }
  }

  /**
   * Ends the run in progress before its next step, from any thread. That run throws a
   * RunnerException of the kind INTERRUPTED. Later runs are not affected.
   */
  public void interrupt() {
    synchronized (handleLock) {
      if (handle != 0) Native.interrupt(handle);
    }
  }

  /** Seeds the generator behind the model's random operators. Otherwise the system does. */
  public synchronized void seed(long seed) {
    Native.seed(handle(), seed);
  }

  /** Sets every state to zeros. */
  public synchronized void resetState() {
    Native.resetState(handle());
  }

  /** Frees the memory and threads that no other session shares. It may be repeated. */
  @Override
  public synchronized void close() {
    synchronized (handleLock) {
      if (handle != 0) Native.release(handle);
      handle = 0;
    }
    if (environment != null) environment.release();
    environment = null;
    source = null;
    borrowed.clear();
  }

  /** Frees a session that was never closed. Android has Cleaner only from version 13. */
  @Override
  @SuppressWarnings("deprecation")
  protected void finalize() {
    close();
  }

  /** The caller holds this session's lock for as long as it uses the result. */
  long handle() {
    if (handle == 0) throw new IllegalStateException("The session is closed. Open another.");
    return handle;
  }

  void keep(Object memory) {
    borrowed.add(memory);
  }

  private void logWarnings() {
    String warnings = Native.decode(Native.takeWarnings(handle));
    if (warnings != null) LOG.warning(warnings.trim());
  }

  private static <T extends Tensor> T find(List<T> tensors, String kind, String name) {
    for (T tensor : tensors) {
      if (tensor.getName().equals(name)) return tensor;
    }
    throw new IllegalArgumentException(
        "The model has no " + kind + " '" + name + "'. It has " + tensors + ".");
  }
}
