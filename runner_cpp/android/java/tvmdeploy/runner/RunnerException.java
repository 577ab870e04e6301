package tvmdeploy.runner;

/** A failure to open or run a package. The message names the cause and the remedy. */
public final class RunnerException extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** What is at fault, in the order of the C API's statuses. */
  public enum Kind {
    /** The runner itself. */
    INTERNAL,
    /** The call, such as a run before every input has a value. */
    USAGE,
    /** The device: its memory, storage, threads or OpenCL. */
    DEVICE,
    /** The package, its key or a tensor's values. */
    BAD_INPUT,
    /** Nothing: Session.interrupt or Generator.cancel ended the call. */
    INTERRUPTED
  }

  private final Kind kind;

  RunnerException(Kind kind, String message, Throwable cause) {
    super(message, cause);
    this.kind = kind;
  }

  /** Called from C++, with a tvmr_status. */
  RunnerException(int status, byte[] message) {
    this(Kind.values()[status - 1], Native.decode(message), null);
  }

  public Kind getKind() {
    return kind;
  }
}
