package tvmdeploy.runner;

import java.io.InputStream;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Objects;

/**
 * A language or speech model with its history: every token that was appended or generated.
 *
 * <pre>{@code
 * Session.fromAsset(context, "chat.tar").use { it.newGenerator() }.use { generator ->
 *   generator.append(*prompt)
 *   generator.generate(GenerateOptions().maxTokens(200)) { token -> show(token); true }
 * }
 * }</pre>
 *
 * <p>Any thread may use a generator. Calls take turns, except cancel and withdrawCancel. A call that
 * fails leaves the history as it was, but for tokens that a listener has got.
 */
public final class Generator implements AutoCloseable {
  /** Gets each token, a stop token too, on the thread that generates. */
  public interface Listener {
    /** Returns whether to go on. It may read or cancel its generator, and not change it. */
    boolean onToken(int token);
  }

  /** Why a generation ended, in the order of the C API's values. */
  public enum Ending {
    STOP_TOKEN,
    MAX_TOKENS,
    CONTEXT_FULL,
    CANCELLED
  }

  /** What the encoder takes, in the order of the C API's values. */
  public enum SourceKind {
    NONE,
    TOKENS,
    AUDIO
  }

  private final List<String> files = new ArrayList<>();
  /** Held to release `handle`, and by cancel, which cannot wait for the generator's own lock. */
  private final Object handleLock = new Object();
  /** Only kept alive, for the memory that it lends. */
  private Source source;
  private Environment environment;
  private volatile long handle;
  private long[] sizes;
  private int[] stopTokens;
  private boolean isGenerating;

  private Generator() {}

  /** Takes over the handle. */
  static Generator of(long handle, Environment environment, Source source) {
    Generator generator = new Generator();
    try {
      generator.describe(handle, environment, source);
    } catch (RuntimeException | Error failure) {
      generator.close();
      throw failure;
    }
    return generator;
  }

  private synchronized void describe(long handle, Environment environment, Source source) {
    this.handle = handle;
    this.source = source;
    this.environment = environment.retain();
    sizes = Native.generatorSizes(handle);
    stopTokens = Native.stopTokens(handle);
    for (byte[] name; (name = Native.fileNameAt(handle, files.size())) != null; ) {
      files.add(Native.decode(name));
    }
  }

  /** The most tokens that the history holds. */
  public int getContext() {
    return (int) sizes[0];
  }

  /** Token ids are below this. */
  public int getVocabulary() {
    return (int) sizes[1];
  }

  public SourceKind getSourceKind() {
    return SourceKind.values()[(int) sizes[2]];
  }

  /** The most tokens or samples that the encoder takes. */
  public int getMaxSource() {
    return (int) sizes[3];
  }

  public int[] getStopTokens() {
    return stopTokens.clone();
  }

  /** The names of the tokenizer's files. */
  public List<String> getFiles() {
    return Collections.unmodifiableList(files);
  }

  /** Reads one of them where it lies in the package, for as long as the generator is open. */
  public InputStream openFile(String name) {
    if (!files.contains(name)) {
      throw new IllegalArgumentException(
          "The package has no file '" + name + "'. It has " + files + ".");
    }
    return new FileStream(Native.encode(name));
  }

  /** Runs the encoder. The history becomes the package's start tokens. */
  public synchronized void encodeTokens(int... tokens) {
    Native.encodeTokens(handle(), Objects.requireNonNull(tokens, "tokens"));
  }

  /** The same for mono 16 kHz samples from -1 to 1. */
  public synchronized void encodeAudio(float[] samples) {
    Native.encodeAudio(handle(), Objects.requireNonNull(samples, "samples"));
  }

  /** Evaluates the tokens and adds all of them to the history, or else none. */
  public synchronized void append(int... tokens) {
    Native.append(handle(), Objects.requireNonNull(tokens, "tokens"));
  }

  /** As append, and returns the natural logarithm of each token's probability. */
  public synchronized float[] score(int... tokens) {
    return Native.score(handle(), Objects.requireNonNull(tokens, "tokens"));
  }

  public Ending generate(Listener listener) {
    return generate(new GenerateOptions(), listener);
  }

  /** Continues the history. What the listener throws ends it, and is thrown from here. */
  public synchronized Ending generate(GenerateOptions options, Listener listener) {
    Objects.requireNonNull(listener, "listener");
    requireNoListener();
    isGenerating = true;
    try {
      int end =
          Native.generate(
              handle(),
              options.maxTokens,
              options.temperature,
              options.topK,
              options.topP,
              options.stopTokens,
              options.allowedTokens,
              listener);
      return Ending.values()[end - 1];
    } finally {
      isGenerating = false;
    }
  }

  /** Those of the next token. */
  public synchronized float[] logits() {
    return Native.logits(handle());
  }

  public synchronized int[] getHistory() {
    return Native.history(handle());
  }

  /** Keeps the first tokens of the history, and what was encoded. */
  public synchronized void rewind(int length) {
    if (length < 0) throw new IllegalArgumentException("length is " + length + ". Give 0 or more.");
    Native.rewind(handle(), length);
  }

  /** Forgets both. */
  public synchronized void reset() {
    Native.reset(handle());
  }

  /** Seeds the sampler. Otherwise the system does. */
  public synchronized void seed(long seed) {
    Native.seedGenerator(handle(), seed);
  }

  /**
   * Ends the call that is running the model, or else the next one. generate then returns CANCELLED,
   * and the others throw a RunnerException of the kind INTERRUPTED.
   */
  public void cancel() {
    setCancelled(true);
  }

  /** Drops a cancel that has ended no call yet. */
  public void withdrawCancel() {
    setCancelled(false);
  }

  /** Cancels a call in progress, waits for it, and frees the cache. It may be repeated. */
  @Override
  public void close() {
    if (Thread.holdsLock(this)) requireNoListener();
    cancel();
    synchronized (this) {
      synchronized (handleLock) {
        if (handle != 0) Native.release(handle);
        handle = 0;
      }
      if (environment != null) environment.release();
      environment = null;
      source = null;
    }
  }

  /** Frees a generator that was never closed. */
  @Override
  @SuppressWarnings("deprecation")
  protected void finalize() {
    close();
  }

  private void setCancelled(boolean isCancelled) {
    synchronized (handleLock) {
      if (handle != 0) Native.setCancelled(handle, isCancelled);
    }
  }

  /** The lock does not keep a listener out, since its thread holds it. */
  private void requireNoListener() {
    if (isGenerating) {
      throw new IllegalStateException(
          "A listener may not change its generator. End the generation first.");
    }
  }

  /** The caller holds this generator's lock for as long as it uses the result. */
  private long handle() {
    if (handle == 0) throw new IllegalStateException("The generator is closed. Make another.");
    return handle;
  }

  private final class FileStream extends InputStream {
    private final byte[] name;
    private long position;

    FileStream(byte[] name) {
      this.name = name;
    }

    @Override
    public int read() {
      byte[] one = new byte[1];
      return read(one, 0, 1) < 0 ? -1 : one[0] & 0xff;
    }

    @Override
    public int read(byte[] bytes, int offset, int size) {
      if (offset < 0 || size < 0 || size > bytes.length - offset) {
        throw new IndexOutOfBoundsException();
      }
      synchronized (Generator.this) {
        int count = Native.readFile(handle(), name, position, bytes, offset, size);
        position += count;
        return count == 0 && size != 0 ? -1 : count;
      }
    }
  }
}
