"""A window that displays frames.

It uses Tk, because `cv2.imshow` deadlocks after PyAV has loaded its own copy of libxcb.
"""

from collections.abc import Callable

from PIL import Image

from pipeline.errors import JoloError


class FrameWindow:
    def __init__(self, on_close: Callable[[], object]) -> None:
        """`on_close` is called for the close button, Q and Escape."""
        try:
            import tkinter
        except ImportError as error:
            raise JoloError(
                "--show needs tkinter (python3-tk on Debian). Install it, or use --render"
            ) from error
        try:
            self._root = tkinter.Tk(className="JOLO")
        except tkinter.TclError as error:
            raise JoloError(f"--show needs a display: {error}. Use --render") from error
        self._root.title("JOLO")
        self._root.protocol("WM_DELETE_WINDOW", on_close)
        for key in ("q", "Q", "<Escape>"):
            self._root.bind(key, lambda _: on_close())
        self._label = tkinter.Label(self._root, borderwidth=0)
        self._label.pack()

    def show_image(self, image: Image.Image) -> None:
        from PIL import ImageOps, ImageTk

        screen_size = self._root.winfo_screenwidth(), self._root.winfo_screenheight()
        if image.width > screen_size[0] or image.height > screen_size[1]:
            image = ImageOps.contain(image, screen_size, Image.Resampling.BILINEAR)
        self._photo = ImageTk.PhotoImage(image, master=self._root)  # Tk keeps no reference
        self._label.configure(image=self._photo)
        self._root.update()
